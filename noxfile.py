"""The regression matrix: `nox` runs every stack, `nox -s 2025-05` one, and `nox -t ci` those that CI runs."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from stacks import ON_CONDA_FORGE, STACKS

NATIVE_TESTS = ("tests/kernel/test_cpu_kernels.py", "tests/layers/test_layers.py", "tests/tensor/test_op_table.py")

nox.options.reuse_venv = "yes"


def define(name):
    old = name in ON_CONDA_FORGE

    @nox.session(
        name=name,
        python="3.12" if old else None,
        venv_backend="micromamba|mamba|conda|venv" if old else "venv",
        tags=["ci"] if old else [],
    )
    def stack(session):
        session.env["OMP_WAIT_POLICY"] = "passive"
        if session.venv_backend != "venv":
            session.conda_install(f"pytorch={STACKS[name][0]}=cpu*", channel="conda-forge")
        session.run_install("python", "stacks.py", name, "numpy", "pytest", "pytest-xdist", "-e", ".")
        pytest = ("python", "-m", "pytest", "--stack", name, "-m", "not gpu", "-n", "2", "--dist", "loadfile")
        session.run(*pytest, "tests/_torch", "tests/upstream", *session.posargs)
        if not session.posargs:
            session.run(*pytest, "-k", "native or cpu_kernels", *NATIVE_TESTS)


for name in STACKS:
    if name != "pinned":  # `make matrix` runs that one in the development environment
        define(name)
