"""What a device can run, with the torch and the Triton that are installed."""

import functools
import importlib
import os
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch.torch_version import TorchVersion

from fp8bridge._torch.dispatch import constant_when_compiled
from fp8bridge._torch.exporters import is_exporting
from fp8bridge.errors import Error

_FIRST_WITH_TRITON, _FIRST_WITH_FP8_CORES, _FIRST_WITH_MX = 80, 89, 100
_HAS_C_KERNELS = find_spec("fp8bridge.kernels._cpu") is not None
HAS_TRITON = find_spec("triton") is not None
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_INSTINCTS = ("gfx942", "gfx950")
# The first torch whose scaled matmul takes a scale per row, by generation. Some builds for sm120 lack that kernel.
_ROW_SCALING = {8: "2.7", 9: "2.5", 10: "2.8"}


class Gpu(NamedTuple):
    """What the Triton kernels may use."""

    name: str  # such as "sm90" or "gfx942"
    fp8_cores: bool
    rounds_once: bool  # in its own conversion to FP8. For sm89, older versions truncate to fp16 first.
    batched_dot: bool
    has_ptx: bool
    is_fnuz: bool = False  # its FP8 cores take only that type, whose exponent has another bias
    least_height: int = 16  # of a tile that its FP8 cores take at full speed

    def precision(self, dtype: torch.dtype) -> str:
        """Returns the `input_precision` at which a dot is as exact as its dtype."""
        return "tf32x3" if dtype == torch.float32 and self.name.startswith("sm") else "ieee"


def capability(device: torch.device) -> int:
    """90 for sm90, and 0 for anything but an NVIDIA GPU."""
    return _capability(device.index) if device.type == "cuda" else 0


def instinct(device: torch.device) -> str | None:
    """Returns the architecture of an AMD Instinct card that the Triton kernels are for, or None."""
    return _instinct(device.index) if device.type == "cuda" and torch.version.hip else None


def has_fp8_cores(device: torch.device) -> bool:
    """Returns whether it has those of NVIDIA, which the FP8 matmuls of torch and of the backends are used on."""
    return capability(device) >= _FIRST_WITH_FP8_CORES


def has_row_scaling(device: torch.device) -> bool:
    return has_fp8_cores(device) and _has_row_scaling(capability(device))


def has_mx_scaling(device: torch.device) -> bool:
    return _has_mx_scaling(capability(device))


def has_cublas_scaling(device: torch.device) -> bool:
    """Whether torch leaves row and block scales to cuBLASLt, which gives a result in any float dtype."""
    return _has_cublas_scaling(capability(device))


def has_grouped_row_scaling(device: torch.device) -> bool:
    """On later cards torch's check passes too, and its kernel traps."""
    return capability(device) // 10 == 9 and torch.__version__ >= "2.8"


def compiler_rounds_once(device: torch.device) -> bool:
    """Whether the code that `torch.compile` generates for a cast gives the reference's codes."""
    return tier(device) == "gpu" and _rounds_once(capability(device))


def tier(device: torch.device) -> str:
    """The module under `fp8bridge.kernels` that serves a device: "cpu", "gpu" or "reference"."""
    if is_exporting():  # the graph must run without our ops
        return "reference"
    if device.type == "cpu":
        return "cpu" if _HAS_C_KERNELS else "reference"
    return "gpu" if HAS_TRITON and _is_served(device) else "reference"


def _is_served(device: torch.device) -> bool:
    return capability(device) >= _FIRST_WITH_TRITON or instinct(device) is not None


def gpu_of(device: torch.device) -> Gpu:
    return gpu(instinct(device) or capability(device))


@functools.cache
def gpu(card: int | str) -> Gpu:
    """Takes the capability of an NVIDIA card, or the architecture of an AMD one."""
    triton = TorchVersion(importlib.import_module("triton").__version__)
    if isinstance(card, str):
        return Gpu(card, fp8_cores=True, rounds_once=False, batched_dot=False, has_ptx=False, is_fnuz=card == "gfx942")
    fp8_cores = card >= _FIRST_WITH_FP8_CORES
    rounds_once, least_height = card >= 90 or (fp8_cores and triton >= "3.9"), 64 if card >= 90 else 16
    return Gpu(f"sm{card}", fp8_cores, rounds_once, triton >= "3.3.1", not IS_INTERPRETED, False, least_height)


def check_has_float8(device: torch.device) -> None:
    if device.type != "mps":
        return
    try:
        torch.ones(1, device=device).to(torch.float8_e4m3fn).float()
    except (TypeError, RuntimeError) as error:
        raise Error(
            f"torch {torch.__version__} has no float8 on Apple's GPUs (mps). Use the CPU, or upgrade torch."
        ) from error


def slowness(device: torch.device, trains: bool, recipe: str) -> str | None:
    """Returns why a recipe is slower than bf16 on an accelerator, if it is sure to be."""
    if device.type in ("cpu", "meta"):
        return None
    if tier(device) == "reference":
        cards = "fp8bridge has kernels only for NVIDIA GPUs from sm80 on, and AMD's gfx942 and gfx950"
        cause = "Triton is not installed" if _is_served(device) else cards
        return f"{cause}, so casts and weight-only layers go through an fp32 copy of the weight at every call"
    card = instinct(device) or f"sm{capability(device)}"
    if trains and not (has_fp8_cores(device) or instinct(device)):
        return f"{card} has no FP8 tensor cores, so training pays for the casts and gains nothing"
    if trains and recipe == "mxfp8" and not has_mx_scaling(device):
        return f"on {card} MXFP8 is multiplied in bf16, so training pays for the casts, where 'blockwise' would gain"
    return None


@constant_when_compiled
def _has_row_scaling(capability: int) -> bool:
    return capability // 10 in _ROW_SCALING and torch.__version__ >= _ROW_SCALING[capability // 10]


@constant_when_compiled
def _has_cublas_scaling(capability: int) -> bool:
    return capability // 10 == 9 and torch.__version__ >= "2.11" and TorchVersion(torch.version.cuda or "0") >= "12.9"


@constant_when_compiled
def _has_mx_scaling(capability: int) -> bool:
    return capability >= _FIRST_WITH_MX and torch.__version__ >= "2.8"


@constant_when_compiled
def _rounds_once(capability: int) -> bool:
    return gpu(capability).rounds_once


@constant_when_compiled
def _capability(index: int | None) -> int:
    return _read_capability(index)


@constant_when_compiled
def _instinct(index: int | None) -> str | None:
    return _read_instinct(index)


@functools.cache
def _read_instinct(index: int | None) -> str | None:
    name: str = torch.cuda.get_device_properties(index).gcnArchName.partition(":")[0]
    return name if name in _INSTINCTS else None


@functools.cache
def _read_capability(index: int | None) -> int:
    if torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor
