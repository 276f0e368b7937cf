"""What a device can run."""

import functools
from importlib.util import find_spec

import torch

from fp8bridge._torch.dispatch import constant_when_compiled

_FIRST_WITH_TRITON, _FIRST_WITH_FP8_CORES = 80, 89
_HAS_C_KERNELS = find_spec("fp8bridge.kernels._cpu") is not None
_HAS_TRITON = find_spec("triton") is not None


def capability(device: torch.device) -> int:
    """90 for sm90, and 0 for anything but an NVIDIA GPU."""
    return _capability(device.index) if device.type == "cuda" else 0


def has_fp8_cores(device: torch.device) -> bool:
    return capability(device) >= _FIRST_WITH_FP8_CORES


def tier(device: torch.device) -> str:
    """The module under `fp8bridge.kernels` that serves a device: "cpu", "gpu" or "reference"."""
    if device.type == "cpu":
        return "cpu" if _HAS_C_KERNELS else "reference"
    return "gpu" if _HAS_TRITON and capability(device) >= _FIRST_WITH_TRITON else "reference"


@constant_when_compiled
def _capability(index: int | None) -> int:
    return _read_capability(index)


@functools.cache
def _read_capability(index: int | None) -> int:
    if torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor
