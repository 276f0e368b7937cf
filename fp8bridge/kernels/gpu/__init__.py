"""Triton kernels for NVIDIA GPUs from sm80 on. Importing this fails where Triton is not installed."""

import torch
from torch import Tensor

from fp8bridge.kernels import devices, reference
from fp8bridge.kernels.formats import PER_ROW, PER_TENSOR, Cast, Scaled, Stack
from fp8bridge.kernels.gpu import block_matmul, grouped, weight_only
from fp8bridge.kernels.gpu import cast as casts
from fp8bridge.kernels.gpu.cast import dequantize

__all__ = ["dequantize", "encode", "grouped_matmul", "grouped_outer", "matmul", "quantize"]


def quantize(x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int) -> list[Scaled]:
    return casts.quantize(x, cast, plain, transposed, align, devices.has_fp8_cores(x.device))


def encode(x: Tensor, amax: Tensor, cast: Cast, align: int) -> Scaled:
    if cast.block not in (PER_TENSOR, PER_ROW):
        return reference.quantize(x, cast, align, amax)
    return casts.quantize(x, cast, True, False, align, devices.has_fp8_cores(x.device), amax)[0]


def grouped_matmul(a: Tensor | Scaled, b: Stack, ends: Tensor, out: Tensor) -> None:
    grouped.matmul(a, b, ends, out, devices.capability(out.device))


def grouped_outer(a: Scaled, b: Scaled, ends: Tensor, out: Tensor) -> None:
    grouped.outer(a, b, ends, out, devices.capability(out.device))


def matmul(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    capability = devices.capability(b.scale.device)
    bias = None if bias is None else bias.contiguous()
    if isinstance(a, Scaled):
        return block_matmul.matmul(a, b, bias, dtype, capability)
    if a.shape[0] <= weight_only.MOST_TOKENS:
        return weight_only.matmul(a, b, bias, dtype, capability)
    # With many tokens arithmetic is the cost, and cuBLAS on a passing float copy beats decoding once per tile.
    return reference.float_matmul(a, dequantize(b, a.dtype), bias, dtype)
