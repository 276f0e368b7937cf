"""The upstream versions that the regression matrix tests. A new release is one more line.

`python stacks.py NAME` installs a stack into the environment that runs it.
"""

import subprocess
import sys
from pathlib import Path

PACKAGES = (
    "torch",
    "torchao",
    "nvidia-modelopt",
    "transformer-engine",
    "accelerate",
    "transformers",
    "diffusers",
    "peft",
)
STACKS = {
    "2024-11": ("2.5.1", "0.7.0", "0.21.0", None, "1.1.1", None, None, None),
    "ao-0.6": ("2.7.0", "0.6.1", None, None, None, None, None, None),
    "2025-05": ("2.7.0", "0.9.0", "0.31.0", None, "1.7.0", "4.51.3", "0.33.1", "0.15.2"),
    "2025-10": ("2.8.0", "0.13.0", "0.37.0", "2.8.0", "1.11.0", "4.57.1", "0.35.2", "0.17.1"),
    "pinned": ("2.13.0", "0.18.0", "0.49.0", "2.21.0", "1.16.0", "5.27.1", "0.43.0", "0.22.0"),
    "newest": ("2.16.0", "0.18.0", "0.49.0", "2.21.0", "1.16.0", "5.27.1", "0.43.0", "0.22.0"),
}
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


def install(name, *more):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", "install", *arguments], check=True)

    undeclared = UNDECLARED.get(name, ("onnx", "einops"))
    pip(*requirements(name), *undeclared, *more)
    if "pulp" in undeclared:
        pip("--no-deps", "torchprofile==0.0.4")  # it would bring torchvision, and with that another torch
    if version := STACKS[name][PACKAGES.index("transformer-engine")]:
        pip("--no-deps", "--upgrade", "--target", str(TE_FOLDER), f"transformer-engine=={version}")


if __name__ == "__main__":
    install(*sys.argv[1:])
