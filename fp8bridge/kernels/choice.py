"""The one choice among the matmul kernels. A forward runs what is chosen here, and the report prints its name."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.kernels import casts, devices, ops, reference, scaled_mm
from fp8bridge.kernels.formats import (
    BLOCK_WIDTH,
    FAST_CODES,
    WHOLE,
    Cast,
    Scaled,
    check_float,
    check_scales,
    with_float_scales,
)

DEQUANTIZING = "torch, on a dequantized weight"


class Kernel(NamedTuple):
    """A way to compute `a @ b.T + bias`. It holds no tensor, so no write to a weight can outdate it."""

    tier: str
    multiply: Callable[..., Tensor]

    @property
    def name(self) -> str:
        if self.multiply is _dequantizing:
            return DEQUANTIZING
        if self.tier == "cpu" and self.multiply is not scaled_mm.matmul:
            return str(importlib.import_module("fp8bridge.kernels.cpu").name())
        return ("triton" if self.tier == "gpu" else self.tier) + " + scaled_mm" * (self.multiply is scaled_mm.matmul)


def choose(device: torch.device, a: Cast | None, b: Cast) -> Kernel:
    """For operands that were cast in these ways. `a` is None if it is float."""
    return _choose(device, a, b) if torch.compiler.is_compiling() else remembered_choice(device, a, b)


def _choose(device: torch.device, a: Cast | None, b: Cast) -> Kernel:
    tier = devices.tier(device)
    if any(cast.block[1] not in (WHOLE, BLOCK_WIDTH) for cast in (a or b, b)):
        # Scales that change within 128 of the inner dimension: a transposed weight, or blocks cut by a shard.
        return Kernel(tier, _dequantizing)
    if b.dtype not in FAST_CODES:
        return Kernel("reference", _reference)
    if a is not None and devices.has_fp8_cores(device) and scaled_mm.takes(a, b):
        return Kernel(tier, scaled_mm.matmul)
    return Kernel(tier, _reference if tier == "reference" else _in_c if tier == "cpu" else _in_triton)


remembered_choice = functools.cache(_choose)


def cast_of(operand: Tensor | Scaled) -> Cast | None:
    """As much of an operand's cast as decides the kernel."""
    return Cast(operand.block, operand.codes.dtype) if isinstance(operand, Scaled) else None


def matmul(
    a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast_accumulation: bool = False
) -> Tensor:
    """`a @ b.T + bias`, where `a` is float or FP8. `fast_accumulation` lets FP8 tensor cores sum with fewer bits."""
    check_scales(b)
    return run(choose(b.codes.device, cast_of(a), Cast(b.block, b.codes.dtype)), a, b, bias, dtype, fast_accumulation)


def run(
    kernel: Kernel, a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast_accumulation: bool
) -> Tensor:
    """For a `b` that has passed `check_scales`. The kernels read by address, so nothing may reach them unchecked."""
    left = a.codes if isinstance(a, Scaled) else a
    (rows, inner), (columns, width), device = left.shape, b.codes.shape, b.codes.device
    if inner != width or (bias is not None and bias.shape != (columns,)):
        raise Error(
            f"Cannot multiply an input of width {inner} by a weight with {width} inputs and {columns} outputs"
            f"{'' if bias is None else f' and a bias of shape {tuple(bias.shape)}'}. Make the sizes agree."
        )
    if left.device != device or (bias is not None and bias.device != device):
        raise Error(f"The FP8 weight is on {device}, and its input or bias is not. Move them to one device.")
    check_float(dtype)
    if bias is not None:
        check_float(bias.dtype)
    is_empty = rows == 0 or columns == 0 or inner == 0
    multiply = _dequantizing if is_empty else kernel.multiply
    return multiply(a, with_float_scales(b), bias, dtype, fast_accumulation)


def _dequantizing(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    floats = casts.dequantize(a, torch.float32) if isinstance(a, Scaled) else a
    return reference.float_matmul(floats, casts.dequantize(b, floats.dtype), bias, dtype)


def _reference(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    return reference.matmul(a, b, bias, dtype)


def _in_c(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    return ops.matmul("cpu", a, b, bias, dtype)


def _in_triton(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    return ops.matmul("gpu", a, b, bias, dtype)
