"""The regression matrix: `nox` runs every stack, `nox -s 2025-05` one, and `nox -t ci` those that CI runs."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
import stacks

NATIVE_TESTS = ("tests/kernel/test_cpu_kernels.py", "tests/layers/test_layers.py", "tests/tensor/test_op_table.py")
# What a new torch is most likely to break.
TORCH_TESTS = (
    "tests/_torch",
    "tests/checkpoint",
    "tests/parallel/test_fsdp.py",
    "tests/parallel/test_gather_training.py",
    "tests/tensor/test_torch_machinery.py",
)

nox.options.reuse_venv = "yes"


def pytest_on(session, name, *packages):
    """Installs a stack, and returns the command that tests it."""
    session.env["OMP_WAIT_POLICY"] = "passive"
    if session.venv_backend not in ("uv", "venv"):
        session.conda_install(f"pytorch={stacks.STACKS[name][0]}=cpu*", channel="conda-forge")
    more = ("numpy", "pytest", "pytest-xdist", *packages, "-e", ".")
    stacks.install(name, *more, pip=session.install, prefix=session.virtualenv.location)
    return ("python", "-m", "pytest", "--stack", name, "-n", "2", "--dist", "loadfile")


def define(name):
    old = name in stacks.ON_CONDA_FORGE

    @nox.session(
        name=name,
        python="3.12" if old else None,
        venv_backend="micromamba|mamba|conda|venv" if old else "uv|venv",
        tags=["ci"] if old else [],
    )
    def stack(session):
        pytest = (*pytest_on(session, name), "-m", "not gpu")
        session.run(*pytest, "tests/_torch", "tests/upstream", *session.posargs)
        if not session.posargs:
            session.run(*pytest, "-k", "native or cpu_kernels", *NATIVE_TESTS)


for name in stacks.STACKS:
    if name != "pinned":  # `make matrix` runs that one in the development environment
        define(name)


@nox.session(name="newest-torch", venv_backend="uv|venv", tags=["ci"])
def newest_torch(session):
    """The contracts with torch, FSDP2 and checkpoints, on the newest stack."""
    pytest = pytest_on(session, "newest", "compressed-tensors")
    session.run(*pytest, "-m", "not gpu and not sweep", *(session.posargs or TORCH_TESTS))
