"""How to install the stacks of patches/tested_versions.py.

`python stacks.py NAME` installs a stack into the environment that runs it, and `python stacks.py --launchers FOLDER`
puts DeepSpeed and ONNX's runtime into a folder beside the pinned one.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

# By path, because this runs before fp8bridge and torch are installed.
_VERSIONS = runpy.run_path(str(Path(__file__).with_name("patches") / "tested_versions.py"))
PACKAGES, STACKS = _VERSIONS["PACKAGES"], _VERSIONS["STACKS"]
# What their ModelOpt and Transformer Engine import without declaring it.
_OLD_MODELOPT = ("pulp", "regex", "scipy", "pynvml")
UNDECLARED = {
    "2024-11": (*_OLD_MODELOPT, "onnx<1.18", "setuptools<80"),
    "ao-0.6": (),
    "2025-05": (*_OLD_MODELOPT, "onnx<1.19"),
}
# conda-forge has small CPU builds of their torch. PyPI's brings several GB of CUDA.
ON_CONDA_FORGE = ("2024-11", "ao-0.6", "2025-05", "2025-10")
# Transformer Engine's Python code without its kernels. In site-packages it would break PEFT's and ModelOpt's imports.
TE_FOLDER = Path(sys.prefix, "te-python")


def requirements(name):
    """What goes into site-packages."""
    versions = dict(zip(PACKAGES, STACKS[name], strict=True)) | {"transformer-engine": None}
    return [f"{package}=={version}" for package, version in versions.items() if version]


def _pip(*arguments):
    """Installs with the uv that the variable UV names, which is quicker, or else with pip."""
    uv = os.environ.get("UV")
    command = [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
    subprocess.run([*command, *arguments], check=True)


def install(name, *more, pip=_pip, prefix=sys.prefix):
    undeclared = UNDECLARED.get(name, ("onnx", "einops"))
    pip(*requirements(name), *undeclared, *more)
    if "pulp" in undeclared:
        pip("--no-deps", "torchprofile==0.0.4")  # it would bring torchvision, and with that another torch
    if version := STACKS[name][PACKAGES.index("transformer-engine")]:
        pip("--no-deps", "--upgrade", "--target", str(Path(prefix, TE_FOLDER.name)), f"transformer-engine=={version}")


def install_launchers(folder):
    """Without their dependencies, which would bring another torch. The stack has all but these."""
    needs = ("flatbuffers", "hjson", "msgpack", "onnx-ir", "py-cpuinfo")
    wanted = (f"{package}=={version}" for package, version in _VERSIONS["LAUNCHERS"].items())
    _pip("--no-deps", "--no-build-isolation", "--upgrade", "--target", folder, *wanted, *needs)


if __name__ == "__main__":
    if sys.argv[1] == "--launchers":
        install_launchers(sys.argv[2])
    else:
        install(*sys.argv[1:])
