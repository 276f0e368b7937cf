"""The one choice among the matmul kernels. A forward runs what is chosen here, and the report prints its name."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.kernels import (
    block_scaled_mm,
    compiled,
    devices,
    observed,
    ops,
    panels,
    plans,
    proofs,
    reference,
    scaled_mm,
    self_tests,
)
from fp8bridge.kernels.plans import KNOWN, layout
from fp8bridge.kernels.protocol import Kernel, Operands
from fp8bridge.kernels.scaling import PER_TENSOR, Cast, Matmul, Scaled, check_float, check_scales

KERNELS: list[Kernel] = [
    scaled_mm.ScaledMm(),
    block_scaled_mm.BlockScaledMm(),
    compiled.CUBLAS,
    compiled.TRITON,
    compiled.AMX,
    compiled.C,
    reference.Reference(),
    panels.Panels(),
]
"""The first that takes the operands and passes its self-test runs. The last refuses none, and needs no self-test."""


class KernelPlan(NamedTuple):
    name: str
    run: Matmul


def choose(device: torch.device, a: Cast | None, b: Cast, dtype: torch.dtype = torch.bfloat16) -> Kernel:
    """For the report, which knows no sizes and runs no self-test. `a` is None if it is float."""
    operands = Operands(device, a, b, None, dtype)
    return next(each for each in KERNELS if each.refusal(operands) is None and not _has_failed(each, a, b))


def matmul(
    a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast_accumulation: bool = False
) -> Tensor:
    """`a @ b.T + bias`, where `a` is float or FP8. `fast_accumulation` lets FP8 tensor cores sum with fewer bits."""
    return plan(a, b, bias, dtype, fast_accumulation).run(a, b, bias)


def plan(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> KernelPlan:
    if ops.is_plain_eager(a[0] if isinstance(a, Scaled) else a, b[0], bias):
        return _known_plan(a, b, bias, dtype, fast)
    kernel = _checked_choice(a, b, bias, dtype, fast, None)  # a compiled graph must not depend on the number of tokens
    run = _as_op(dtype) if kernel.is_opaque and not _is_empty(a, b) else _general(kernel, a, b, dtype, fast)
    return KernelPlan("" if torch.compiler.is_compiling() else kernel.name, run)


def _known_plan(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> KernelPlan:
    key = (layout(a), layout(b), layout(bias), dtype, fast)
    known: KernelPlan = KNOWN.get(key) or plans.remember(key, direct_plan(a, b, bias, dtype, fast))
    return known


def direct_plan(a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> KernelPlan:
    """For plain tensors in eager mode. A float `a` may have more dimensions, if it is contiguous."""
    is_flat = isinstance(a, Scaled) or a.dim() == 2
    kernel = _checked_choice(a if is_flat else a.flatten(0, -2), b, bias, dtype, fast, (a, b, dtype))
    if not _is_empty(a, b) and (direct := kernel.plan(a, b, bias, dtype, fast)):
        return KernelPlan(kernel.name, direct)
    run, shape = _general(kernel, a, b, dtype, fast), () if is_flat else (*a.shape[:-1], len(b.codes))
    return KernelPlan(kernel.name, run if is_flat else lambda a, b, bias: run(a.flatten(0, -2), b, bias).view(shape))


def _general(kernel: Kernel, a: Tensor | Scaled, b: Scaled, dtype: torch.dtype, fast: bool) -> Matmul:
    multiply = (KERNELS[-1] if _is_empty(a, b) else kernel).multiply
    return lambda a, b, bias: multiply(a, b, bias, dtype, fast)


def _is_empty(a: Tensor | Scaled, b: Scaled) -> bool:
    return b.codes.numel() == 0 or (a.codes if isinstance(a, Scaled) else a).numel() == 0


def _checked_choice(
    a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool, call: Any
) -> Kernel:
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
    cast = a.form() if isinstance(a, Scaled) else None
    operands = Operands(device, cast, b.form(), call, dtype)
    sizes, strides = (self_tests.ROWS, self_tests.COLUMNS, self_tests.RAGGED_INNER), None
    if call is not None and proofs.is_required(device):
        sizes = self_tests.sizes_like(rows, columns, inner, cast is None)
        strides = self_tests.strides_like(left, b.codes, sizes)
    of_bias = None if bias is None else bias.dtype
    form = (left.dtype if cast is None else cast, operands.b, of_bias, dtype, fast, sizes, strides)
    for index, kernel in enumerate(KERNELS):
        if kernel.refusal(operands) is None:
            is_tried_here = kernel.needs_self_test and not (call is None and kernel.is_opaque)
            if not is_tried_here or proofs.passes_self_test(kernel.name, _self_test, device, *form, index):
                return kernel
    raise AssertionError("the last kernel refuses nothing")


def _self_test(device: torch.device, *form: Any) -> None:
    """The form ends with the kernel's index, because older compilers take no object for a constant."""
    self_tests.matmul(KERNELS[form[-1]], device, *form[:-1])


def _has_failed(kernel: Kernel, a: Cast | None, b: Cast) -> bool:
    """With such blocks and codes."""
    for failure in proofs.failures() if kernel.needs_self_test else ():
        if failure.kernel == kernel.name:
            left, right = failure.form[:2]
            if (left[:2] if isinstance(left, Cast) else None) == (a and a[:2]) and right[:2] == b[:2]:
                return True
    return False


_WITHOUT_FALLBACK = " without fallback"


def _as_op(dtype: torch.dtype) -> Matmul:
    """Opaque kernels have no fast accumulation."""

    def run(a: Tensor | Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
        left = a if isinstance(a, Scaled) else (a, None, PER_TENSOR)
        tier = devices.tier(b.codes.device) + _WITHOUT_FALLBACK * proofs.refuses_fallback()  # a graph runs no hook
        out: Tensor = torch.ops.fp8bridge.matmul(*left, *b, bias, dtype, tier)
        return out

    return run


def _op(
    a: Tensor, a_scale: Tensor | None, a_block: list[int], b: Tensor, b_scale: Tensor, b_block: list[int],
    bias: Tensor | None, dtype: torch.dtype, tier: str,
) -> Tensor:  # fmt: skip
    left, right = a if a_scale is None else Scaled(a, a_scale, tuple(a_block)), Scaled(b, b_scale, tuple(b_block))
    is_strict = tier.endswith(_WITHOUT_FALLBACK) and not proofs.refuses_fallback()
    try:
        if is_strict:
            proofs.refuse_fallback(True)
        name, run = _known_plan(left, right, bias, dtype, False)
    finally:
        if is_strict:
            proofs.refuse_fallback(False)
    if a_scale is None:  # only now is the number of tokens known
        observed.note(b, name)
    return run(left, right, bias)


# The schema must stay as it is: Inductor keeps graphs that call it on disk, under keys that do not show our version.
ops.define(
    "matmul",
    "(Tensor a, Tensor? a_scale, int[] a_block, Tensor b, Tensor b_scale, int[] b_block, Tensor? bias, "
    "ScalarType dtype, str tier) -> Tensor",
    _op,
    lambda a, a_scale, a_block, b, b_scale, b_block, bias, dtype, tier: a.new_empty(
        a.shape[0], b.shape[0], dtype=dtype
    ),
)
