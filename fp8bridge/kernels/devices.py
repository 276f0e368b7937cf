"""What a device can run."""

import functools
import importlib.util

import torch

_FIRST_WITH_TRITON, _FIRST_WITH_FP8_CORES = 80, 89


def capability(device: torch.device) -> int:
    """90 for sm90, and 0 for anything but an NVIDIA GPU."""
    return _capability(device.index) if device.type == "cuda" else 0


def has_fp8_cores(device: torch.device) -> bool:
    return capability(device) >= _FIRST_WITH_FP8_CORES


def tier(device: torch.device) -> str:
    """The module under `fp8bridge.kernels` that serves a device: "cpu", "gpu" or "reference"."""
    if device.type == "cpu":
        return "cpu" if _installed("fp8bridge.kernels._cpu") else "reference"
    if capability(device) >= _FIRST_WITH_TRITON and _installed("triton"):
        return "gpu"
    return "reference"


# The compiler traces through a cache, so each cached lookup sits behind a function that it takes as a constant.
@torch.compiler.assume_constant_result
def _capability(index: int | None) -> int:
    return _read_capability(index)


@functools.cache
def _read_capability(index: int | None) -> int:
    if torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor


@torch.compiler.assume_constant_result
def _installed(module: str) -> bool:
    return _find(module)


@functools.cache
def _find(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
