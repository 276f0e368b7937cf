"""The one choice among the matmul kernels. A forward runs what is chosen here, and the report prints its name."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.kernels import compiled, ops, panels, plans, reference, scaled_mm
from fp8bridge.kernels.formats import (
    Cast,
    Matmul,
    Scaled,
    check_float,
    check_scales,
)
from fp8bridge.kernels.plans import KNOWN, layout
from fp8bridge.kernels.protocol import Kernel, Operands

KERNELS: list[Kernel] = [
    scaled_mm.ScaledMm(),
    compiled.CUBLAS,
    compiled.TRITON,
    compiled.AMX,
    compiled.C,
    reference.Reference(),
    panels.Panels(),
]
"""The first that does not refuse the operands runs. The last refuses none."""


class KernelPlan(NamedTuple):
    name: str
    run: Matmul


def choose(device: torch.device, a: Cast | None, b: Cast, call: Any = None) -> Kernel:
    """The arguments are those of `Operands`."""
    operands = Operands(device, a, b, call)
    return next(kernel for kernel in KERNELS if kernel.refusal(operands) is None)


def matmul(
    a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast_accumulation: bool = False
) -> Tensor:
    """`a @ b.T + bias`, where `a` is float or FP8. `fast_accumulation` lets FP8 tensor cores sum with fewer bits."""
    return plan(a, b, bias, dtype, fast_accumulation).run(a, b, bias)


def plan(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> KernelPlan:
    if not ops.is_plain_eager(a[0] if isinstance(a, Scaled) else a, b[0], bias):
        kernel = _checked_choice(a, b, bias, dtype, None)  # a compiled graph must not depend on the number of tokens
        return KernelPlan("" if torch.compiler.is_compiling() else kernel.name, _general(kernel, a, b, dtype, fast))
    key = (layout(a), layout(b), layout(bias), dtype, fast)
    known: KernelPlan = KNOWN.get(key) or plans.remember(key, direct_plan(a, b, bias, dtype, fast))
    return known


def direct_plan(a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> KernelPlan:
    """For plain tensors in eager mode. A float `a` may have more dimensions, if it is contiguous."""
    is_flat = isinstance(a, Scaled) or a.dim() == 2
    kernel = _checked_choice(a if is_flat else a.flatten(0, -2), b, bias, dtype, (a, b, dtype))
    if not _is_empty(a, b) and (direct := kernel.plan(a, b, bias, dtype, fast)):
        return KernelPlan(kernel.name, direct)
    run, shape = _general(kernel, a, b, dtype, fast), () if is_flat else (*a.shape[:-1], len(b.codes))
    return KernelPlan(kernel.name, run if is_flat else lambda a, b, bias: run(a.flatten(0, -2), b, bias).view(shape))


def _general(kernel: Kernel, a: Tensor | Scaled, b: Scaled, dtype: torch.dtype, fast: bool) -> Matmul:
    multiply = (KERNELS[-1] if _is_empty(a, b) else kernel).multiply
    return lambda a, b, bias: multiply(a, b, bias, dtype, fast)


def _is_empty(a: Tensor | Scaled, b: Scaled) -> bool:
    return b.codes.numel() == 0 or (a.codes if isinstance(a, Scaled) else a).numel() == 0


def _checked_choice(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, call: Any) -> Kernel:
    """The kernels read by address, so nothing may reach them unchecked."""
    check_scales(b)
    left = a.codes if isinstance(a, Scaled) else a
    (_, inner), (columns, width), device = left.shape, b.codes.shape, b.codes.device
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
    return choose(device, a.form() if isinstance(a, Scaled) else None, b.form(), call)
