"""The one choice among the matmul kernels. A forward runs what is chosen here, and the report prints its name."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.kernels import casts, devices, ops, panels, plans, reference, scaled_mm
from fp8bridge.kernels.formats import (
    FAST_CODES,
    MATMUL_WIDTHS,
    Cast,
    Matmul,
    Scaled,
    check_float,
    check_scales,
)
from fp8bridge.kernels.plans import KNOWN, layout

DEQUANTIZING = "torch, on a dequantized weight"


class Kernel(NamedTuple):
    """A way to compute `a @ b.T + bias`."""

    tier: str
    multiply: Callable[..., Tensor]

    @property
    def name(self) -> str:
        if self.multiply is _dequantizing:
            return DEQUANTIZING
        if self.tier == "cpu" and self.multiply is not scaled_mm.matmul:
            return str(importlib.import_module("fp8bridge.kernels.cpu").name())
        return ("triton" if self.tier == "gpu" else self.tier) + " + scaled_mm" * (self.multiply is scaled_mm.matmul)


class Plan(NamedTuple):
    kernel: Kernel
    run: Matmul


def choose(device: torch.device, a: Cast | None, b: Cast) -> Kernel:
    """For operands that were cast in these ways. `a` is None if it is float."""
    tier = devices.tier(device)
    if any(cast.block[1] not in MATMUL_WIDTHS for cast in (a or b, b)):
        # Scales that change within 32 of the inner dimension: a transposed weight, or blocks cut by a shard.
        return Kernel(tier, _dequantizing)
    if b.dtype not in FAST_CODES:
        return Kernel("reference", _reference)
    if a is not None and scaled_mm.takes(device, a, b):
        return Kernel(tier, scaled_mm.matmul)
    return Kernel(tier, _reference if tier == "reference" else _in_c if tier == "cpu" else _in_triton)


def matmul(
    a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast_accumulation: bool = False
) -> Tensor:
    """`a @ b.T + bias`, where `a` is float or FP8. `fast_accumulation` lets FP8 tensor cores sum with fewer bits."""
    return plan(a, b, bias, dtype, fast_accumulation).run(a, b, bias)


def plan(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Plan:
    if not ops.is_plain_eager(a[0] if isinstance(a, Scaled) else a, b[0], bias):
        return _through_ops(a, b, bias, dtype, fast)
    key = (layout(a), layout(b), layout(bias), dtype, fast)
    known: Plan = KNOWN.get(key) or plans.remember(key, direct_plan(a, b, bias, dtype, fast))
    return known


def direct_plan(a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Plan:
    """For plain tensors in eager mode. A float `a` may have more dimensions, if it is contiguous."""
    is_flat = isinstance(a, Scaled) or a.dim() == 2
    kernel, run = _through_ops(a if is_flat else a.flatten(0, -2), b, bias, dtype, fast)
    is_empty = not (b.codes.numel() and (a.codes if isinstance(a, Scaled) else a).numel())
    if kernel.multiply in (_in_c, _in_triton) and not is_empty:
        return Plan(kernel, ops.kernels_of(kernel.tier).plan_matmul(a, b, bias, dtype))
    if kernel.multiply is scaled_mm.matmul and not is_empty:
        return Plan(kernel, scaled_mm.plan(a, b, bias, dtype, fast, run))
    shape = () if is_flat else (*a.shape[:-1], len(b.codes))
    return Plan(kernel, run if is_flat else lambda a, b, bias: run(a.flatten(0, -2), b, bias).view(shape))


def _through_ops(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Plan:
    """The kernels read by address, so nothing may reach them unchecked."""
    check_scales(b)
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
    kernel = choose(device, a.form() if isinstance(a, Scaled) else None, b.form())
    multiply = _dequantizing if rows == 0 or columns == 0 or inner == 0 else kernel.multiply
    return Plan(kernel, lambda a, b, bias: multiply(a, b, bias, dtype, fast))


def _dequantizing(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    floats = casts.dequantize(a, torch.float32) if isinstance(a, Scaled) else a
    return panels.matmul(floats, b, bias, dtype)


def _reference(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    return reference.matmul(a, b, bias, dtype)


def _in_c(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    return ops.matmul("cpu", a, b, bias, dtype)


def _in_triton(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    return ops.matmul("gpu", a, b, bias, dtype)
