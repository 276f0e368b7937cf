"""The regression matrix: `nox` runs every stack but the pinned one, and `nox -s 2025-05` one of them."""

import sys
from functools import partial
from pathlib import Path

import nox
from uv import find_uv_bin

sys.path.insert(0, str(Path(__file__).parent))
import stacks

UPSTREAM_TESTS = ("tests/_torch", "tests/upstream")
NATIVE_OR_UPSTREAM = "native or cpu_kernels or test_contracts or upstream"
NATIVE_TESTS = ("tests/kernel/test_cpu_kernels.py", "tests/layers/test_layers.py", "tests/tensor/test_op_table.py")
COMPILE_TESTS = "tests/kernel/test_triton_without_gpu.py"
LOWEST_TESTS = "tests/project/test_lowest_versions.py"
# What a new torch is most likely to break.
TORCH_TESTS = (
    "tests/checkpoint",
    "tests/parallel/test_forwards.py",
    "tests/parallel/test_fsdp.py",
    "tests/parallel/test_gather_training.py",
    "tests/tensor/test_torch_machinery.py",
)
CONDA = "micromamba|mamba|conda|venv"
PROJECT = nox.project.load_toml("pyproject.toml")["project"]

nox.options.reuse_venv = "yes"


def pytest(session, *arguments):
    """Tests the checkout, whose C kernels fit every Python. To install it would build them again, under other tests."""
    environment = {"PYTHONPATH": str(Path.cwd()), "OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
    session.run("python", "-m", "pytest", "--quiet", *arguments, env=environment)


def install_cpu_torch(session, version):
    """Does nothing without conda. The install from PyPI that follows then brings torch with CUDA."""
    if session.venv_backend not in ("uv", "venv"):
        session.conda_install(f"pytorch={version}=cpu*", channel="conda-forge")


def install(session, *arguments):
    """Installs with uv, also in a conda environment, where nox itself would use pip."""
    where = ("--python", session.virtualenv.location)
    session.run_install(find_uv_bin(), "pip", "install", *where, *arguments, external=True, silent=True)


def define(name):
    old = name in stacks.ON_CONDA_FORGE

    @nox.session(name=name, python="3.12" if old else None, venv_backend=CONDA if old else "uv|venv")
    def stack(session):
        install_cpu_torch(session, stacks.STACKS[name][0])
        more = (*PROJECT["dependencies"], "pytest", *([] if old else ["compressed-tensors"]))
        stacks.install(name, *more, pip=partial(install, session), prefix=session.virtualenv.location)
        on_stack = ("--stack", name, "-m", "not gpu")
        if session.posargs or name == "ao-0.6":  # its torch is that of 2025-05
            pytest(session, *on_stack, *UPSTREAM_TESTS, *session.posargs)
            return
        pytest(session, *on_stack, "-k", NATIVE_OR_UPSTREAM, *NATIVE_TESTS, *UPSTREAM_TESTS)
        if name == "newest":
            pytest(session, "--stack", name, "-m", "not gpu and not sweep", *TORCH_TESTS)
        if name == "2024-11":
            install(session, "triton==3.1.0", "setuptools<80")  # that of torch 2.5
            pytest(session, *on_stack, COMPILE_TESTS)


# The longest sessions come first, so that none is left to run alone at the end.
@nox.session(name="gpu-rehearsal", venv_backend="uv|venv")
def gpu_rehearsal(session):
    """`make gpu`, on what a rented GPU machine may have: torch 2.11 with its Triton 3.6, and no torchao."""
    packages = ("torch==2.11.0", "transformers==5.17.0", "accelerate==1.15.0", "peft", "pytest")
    install(session, *packages, *PROJECT["dependencies"])
    pytest(session, COMPILE_TESTS)
    session.run("make", "gpu-rehearsal", "PYTHON=python", external=True)


for name in sorted(stacks.STACKS, key=lambda name: len(stacks.requirements(name)))[::-1]:
    if name != "pinned":  # `make matrix` runs that one in the development environment
        define(name)


@nox.session(python="3.11", venv_backend=CONDA)
def lowest(session):
    """The lowest versions that pyproject.toml allows. Those of torch and the backends are in the stacks."""
    extras = (PROJECT["optional-dependencies"][name] for name in ("export", "plot", "examples"))
    wanted = [each for group in (PROJECT["dependencies"], *extras) for each in group if not each.startswith("torch")]
    install_cpu_torch(session, "2.10.0")  # that compressed-tensors allows no later one
    install(session, "torch==2.10.0", *(each.replace(">=", "==") for each in wanted), "pytest")
    pytest(session, LOWEST_TESTS)
    install(session, "transformers==5.0.0")  # too old for Fp8Config, and yet not to be broken by the patches
    pytest(session, LOWEST_TESTS, "-k", "plain_load")
