"""The upstream versions that the regression matrix tests. A new release is one more line.

`python stacks.py NAME` prints a stack's requirements.
"""

import sys

PACKAGES = ("torch", "torchao", "accelerate", "transformers", "diffusers", "peft")
STACKS = {
    "2024-11": ("2.5.1", "0.7.0", "1.1.1", None, None, None),
    "ao-0.6": ("2.7.0", "0.6.1", None, None, None, None),
    "2025-05": ("2.7.0", "0.9.0", "1.7.0", "4.51.3", "0.33.1", "0.15.2"),
    "2025-10": ("2.8.0", "0.13.0", "1.11.0", "4.57.1", "0.35.2", "0.17.1"),
    "pinned": ("2.13.0", "0.18.0", "1.16.0", "5.27.1", "0.43.0", "0.22.0"),
    "newest": ("2.16.0", "0.18.0", "1.16.0", "5.27.1", "0.43.0", "0.22.0"),
}
# conda-forge has small CPU builds of their torch. PyPI's brings several GB of CUDA.
ON_CONDA_FORGE = ("2024-11", "ao-0.6", "2025-05", "2025-10")


def requirements(name):
    return [f"{package}=={version}" for package, version in zip(PACKAGES, STACKS[name], strict=True) if version]


if __name__ == "__main__":
    print(*requirements(sys.argv[1]))
