"""Triton kernels for NVIDIA's GPUs from sm80 on, and AMD's gfx942 and gfx950. It needs Triton."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels import devices, plans, reference
from fp8bridge.kernels.gpu import amax, block_matmul, elementwise, group_cast, grouped, routes, weight_only
from fp8bridge.kernels.gpu import cast as casts
from fp8bridge.kernels.gpu.elementwise import dequantize, row_major
from fp8bridge.kernels.scaling import PER_TENSOR, Block, Cast, Matmul, Scaled, with_contiguous_rows

__all__ = ["amax", "casts", "dequantize", "grouped", "routes", "row_major"]  # beside what it defines


def name() -> str:
    return "triton"


def plan_quantize(
    x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int, dtype: torch.dtype | None = None,
    shared: tuple[int, int] | None = None,
) -> Callable[..., list[Scaled]]:  # fmt: skip
    return casts.plan(x, dtype or x.dtype, cast, plain, transposed, align, _gpu(x), shared)


def encode(x: Tensor, amax: Tensor, cast: Cast, align: int, dtype: torch.dtype | None = None) -> Scaled:
    if not elementwise.encodes(cast.block):
        return reference.quantize(x.to(dtype or x.dtype), cast, align, amax)
    return elementwise.encode(x, dtype or x.dtype, amax, cast, align, _gpu(x))


def quantize_product(x: Tensor, factors: Tensor, cast: Cast) -> Scaled:
    key = (plans.layout(x), cast, "product")
    run = plans.KNOWN.get(key) or plans.remember(key, casts.plan_rows(x, torch.float32, cast, 1, _gpu(x)))
    out: Scaled = run(x, factors)
    return out


def quantize_groups(x: Tensor, *args: Any) -> tuple[Any, ...]:
    return group_cast.quantize(x, *args, gpu=_gpu(x))  # type: ignore[misc]


def exchanged_parts(x: Tensor, block: Block, shared: tuple[int, int]) -> int:
    """How many values for each block a cast sends to the other ranks."""
    parts = amax.plan(x, x.dtype, block, True, True, _gpu(x), shared)[1]
    return parts[block != PER_TENSOR and shared[0] == 0]


def copies_to_float(a: Tensor | Scaled, b: Scaled, dtype: torch.dtype) -> bool:
    if isinstance(a, Scaled):
        return False
    return not weight_only.choose_tile(a.shape[:-1].numel(), len(b.codes), a.dtype, b.block[1], _gpu(b.codes)).height


def plan_matmul(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Matmul:
    left, gpu = _by_rows(a), _gpu(b.codes)
    if isinstance(left, Scaled):
        run = block_matmul.plan(left, right := _by_rows(b), dtype, gpu)
    else:
        run = weight_only.plan(left, right := _by_rows(b), dtype, gpu)
    if left is a and right is b and (bias is None or bias.is_contiguous()):
        return run
    return lambda a, b, bias: run(_by_rows(a), _by_rows(b), None if bias is None else bias.contiguous())


def _by_rows(x: Any) -> Any:
    if not isinstance(x, Scaled):
        return x if x.dim() != 2 else with_contiguous_rows(x)
    return x if x.codes.stride(1) == 1 else Scaled(row_major(x.codes, x.codes.shape[1]), x.scale, x.block)


def _gpu(x: Tensor) -> devices.Gpu:
    return devices.gpu_of(x.device)
