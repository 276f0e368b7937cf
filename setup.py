"""Builds the CPU kernels. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

cpu_kernels = Extension(
    "fp8bridge.kernels._cpu",
    sources=sorted(glob("fp8bridge/kernels/csrc/*.c")),
    depends=sorted(glob("fp8bridge/kernels/csrc/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=fast", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,  # without a compiler, the reference kernels run
)

setup(ext_modules=[cpu_kernels], options={"bdist_wheel": {"py_limited_api": "cp310"}})
