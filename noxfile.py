"""The regression matrix: `nox` runs every stack, `nox -s 2025-05` one, and `nox -t ci` those that CI runs."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
import stacks

NATIVE_TESTS = ("tests/kernel/test_cpu_kernels.py", "tests/layers/test_layers.py", "tests/tensor/test_op_table.py")
COMPILE_TESTS = "tests/kernel/test_triton_without_gpu.py"
LOWEST_TESTS = "tests/project/test_lowest_versions.py"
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
        pytest = (*pytest_on(session, name, *([] if old else ["compressed-tensors"])), "-m", "not gpu")
        session.run(*pytest, "tests/_torch", "tests/upstream", *session.posargs)
        if not session.posargs:
            session.run(*pytest, "-k", "native or cpu_kernels", *NATIVE_TESTS)
        if name == "2024-11" and not session.posargs:
            session.install("triton==3.1.0", "setuptools<80")  # that of torch 2.5
            session.run(*pytest, "--dist", "load", COMPILE_TESTS)


for name in stacks.STACKS:
    if name != "pinned":  # `make matrix` runs that one in the development environment
        define(name)


@nox.session(name="newest-torch", venv_backend="uv|venv", tags=["ci"])
def newest_torch(session):
    """The contracts with torch, FSDP2 and checkpoints, on the newest stack."""
    pytest = pytest_on(session, "newest", "compressed-tensors")
    session.run(*pytest, "-m", "not gpu and not sweep", *(session.posargs or TORCH_TESTS))


@nox.session(name="gpu-rehearsal", venv_backend="uv|venv", tags=["ci"])
def gpu_rehearsal(session):
    """`make gpu`, on what a rented GPU machine may have: torch 2.11 with its Triton 3.6, and no torchao."""
    packages = ("torch==2.11.0", "transformers==5.17.0", "accelerate==1.15.0", "peft", "pytest", "pytest-xdist")
    session.install(*packages, "-e", ".")
    session.run("python", "-m", "pytest", "-n", "2", COMPILE_TESTS)
    session.run("make", "gpu-rehearsal", "PYTHON=python", external=True)


@nox.session(venv_backend="uv|venv", tags=["ci"])
def lowest(session):
    """The lowest versions that pyproject.toml allows. Those of torch and the backends are in the stacks."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    extras = (project["optional-dependencies"][name] for name in ("export", "plot", "examples"))
    wanted = [each for group in (project["dependencies"], *extras) for each in group if not each.startswith("torch")]
    session.install("torch==2.10.0", *(each.replace(">=", "==") for each in wanted), "pytest", "-e", ".")
    session.run("python", "-m", "pytest", LOWEST_TESTS)
    session.install("transformers==5.0.0")  # too old for Fp8Config, and yet not to be broken by the patches
    session.run("python", "-m", "pytest", LOWEST_TESTS, "-k", "plain_load")
