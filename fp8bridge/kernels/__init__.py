"""Casts and matmuls on plain local matrices, and the choice of kernel for each. Nothing here records gradients."""

import importlib

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.kernels import devices, ops, reference, scaled_mm
from fp8bridge.kernels.formats import (
    ALIGNMENT,
    BLOCK_WIDTH,
    E4M3,
    E5M2,
    FLOAT_DTYPES,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    PER_TILE,
    WHOLE,
    Cast,
    Scaled,
    block_count,
)

_FAST_BLOCKS = (PER_TENSOR, PER_ROW, PER_STRIP, PER_TILE)
_FAST_WIDTHS = (WHOLE, BLOCK_WIDTH)
_FAST_CODES = (E4M3, E5M2)


def quantize(x: Tensor, cast: Cast) -> Scaled:
    return _quantize(x, cast, True, False, 1)[0]


def operands(x: Tensor, plain: Cast | None, transposed: Cast | None) -> tuple[Scaled | None, Scaled | None]:
    """`x` and `x.T`, each quantized if it has a cast, and padded with zero codes to a width that tensor cores take."""
    if plain is not None and plain == transposed:
        first, second = _quantize(x, plain, True, True, ALIGNMENT)
        return first, second
    return (
        None if plain is None else _quantize(x, plain, True, False, ALIGNMENT)[0],
        None if transposed is None else _quantize(x, transposed, False, True, ALIGNMENT)[0],
    )


def encode(x: Tensor, amax: Tensor, cast: Cast, align: int = 1) -> Scaled:
    """Quantizes part of a larger matrix, with the amax that each block has in the whole."""
    check_float(x.dtype)
    tier = devices.tier(x.device)
    if tier == "reference" or x.numel() == 0 or cast.dtype not in _FAST_CODES:
        return reference.quantize(x.detach(), cast, align, amax)
    return ops.encode(tier, x, amax, cast, align)


def dequantize(matrix: Scaled, dtype: torch.dtype) -> Tensor:
    _check_scales(matrix)
    codes = matrix.codes
    tier = devices.tier(codes.device)
    if tier == "reference" or codes.numel() == 0 or codes.dtype not in _FAST_CODES or dtype not in FLOAT_DTYPES:
        return reference.dequantize(matrix, dtype)
    return ops.dequantize(tier, matrix, dtype)


def matmul(
    a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast_accumulation: bool = False
) -> Tensor:
    """`a @ b.T + bias`, where `a` is float or FP8. `fast_accumulation` lets FP8 tensor cores sum with fewer bits."""
    left, right = a.codes if isinstance(a, Scaled) else a, b.codes
    (rows, inner), (columns, width), device = left.shape, right.shape, right.device
    # The C and Triton kernels read by address, so nothing may reach them unchecked.
    _check_scales(b)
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

    if b.block[1] not in _FAST_WIDTHS or (isinstance(a, Scaled) and a.block[1] not in _FAST_WIDTHS):
        # Scales that change within 128 of the inner dimension: a transposed weight, or blocks cut by a shard.
        floats = dequantize(a, torch.float32) if isinstance(a, Scaled) else a
        return reference.float_matmul(floats, dequantize(b, floats.dtype), bias, dtype)
    if rows == 0 or columns == 0 or inner == 0 or right.dtype not in _FAST_CODES:
        return reference.matmul(a, b, bias, dtype)
    if isinstance(a, Scaled) and devices.has_fp8_cores(device) and scaled_mm.takes(a, b):
        return scaled_mm.matmul(a, b, bias, dtype, fast_accumulation)
    tier = devices.tier(device)
    return reference.matmul(a, b, bias, dtype) if tier == "reference" else ops.matmul(tier, a, b, bias, dtype)


def describe(device: torch.device, activation: Cast | None) -> str:
    """Names the kernels that a layer gets, for the report."""
    tier = devices.tier(device)
    if tier == "cpu":
        return str(importlib.import_module("fp8bridge.kernels.cpu").name())
    name = "triton" if tier == "gpu" else "reference"
    if activation is not None and activation.block[1] == WHOLE and devices.has_fp8_cores(device):
        return f"{name} + scaled_mm"
    return name


def _quantize(x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int) -> list[Scaled]:
    check_float(x.dtype)
    tier = devices.tier(x.device)
    if tier == "reference" or x.numel() == 0 or cast.block not in _FAST_BLOCKS or cast.dtype not in _FAST_CODES:
        x = x.detach()
        return [reference.quantize(source, cast, align) for source in [x] * plain + [x.t()] * transposed]
    return ops.quantize(tier, x, cast, plain, transposed, align)


def _check_scales(matrix: Scaled) -> None:
    """A stored matrix may come from a file."""
    (rows, columns), (height, width), scale = matrix.codes.shape, matrix.block, matrix.scale
    if scale.dtype != torch.float32 or scale.shape != (block_count(rows, height), block_count(columns, width)):
        raise Error(
            f"An FP8 matrix of {rows} x {columns} in blocks of {matrix.block} cannot have {scale.dtype} scales "
            f"of shape {tuple(scale.shape)}. Quantize it again from the float weight."
        )


def check_float(dtype: torch.dtype) -> None:
    if dtype in FLOAT_DTYPES:
        return
    if dtype.is_floating_point and dtype.itemsize == 1:
        raise Error(
            f"An FP8 layer got an input or bias in raw {dtype}, with no scale. If FSDP's MixedPrecisionPolicy has that "
            "param_dtype, give it cast_forward_inputs=False, and list the float parameters in ignored_params."
        )
    raise Error(f"FP8 layers take float32, bfloat16 or float16, not {dtype}. Convert the model and its input.")
