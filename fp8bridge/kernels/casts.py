"""Casts to FP8 and back, each on the fastest kernel that takes it."""

import torch
from torch import Tensor

from fp8bridge.kernels import devices, ops, reference
from fp8bridge.kernels.formats import (
    ALIGNMENT,
    FAST_CODES,
    FLOAT_DTYPES,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    PER_TILE,
    Cast,
    Scaled,
    check_float,
    check_scales,
    with_float_scales,
)

_FAST_BLOCKS = (PER_TENSOR, PER_ROW, PER_STRIP, PER_TILE)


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
    if tier == "reference" or x.numel() == 0 or cast.dtype not in FAST_CODES:
        return reference.quantize(x.detach(), cast, align, amax)
    return ops.encode(tier, x, amax, cast, align)


def quantize_with_scale(x: Tensor, cast: Cast, scale: float) -> Scaled:
    """With one fixed scale, past which values saturate. NaN or inf in `x` still makes the scale non-finite."""
    amax = reference.block_amax(x.detach(), PER_TENSOR) * 0 + scale * torch.finfo(cast.dtype).max
    return encode(x, amax, Cast(PER_TENSOR, cast.dtype, cast.rule, cast.least_amax))


def dequantize(matrix: Scaled, dtype: torch.dtype) -> Tensor:
    check_scales(matrix)
    matrix, codes = with_float_scales(matrix), matrix.codes
    tier = devices.tier(codes.device)
    if tier == "reference" or codes.numel() == 0 or codes.dtype not in FAST_CODES or dtype not in FLOAT_DTYPES:
        return reference.dequantize(matrix, dtype)
    return ops.dequantize(tier, matrix, dtype)


def _quantize(x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int) -> list[Scaled]:
    check_float(x.dtype)
    tier = devices.tier(x.device)
    if tier == "reference" or x.numel() == 0 or cast.block not in _FAST_BLOCKS or cast.dtype not in FAST_CODES:
        x = x.detach()
        return [reference.quantize(source, cast, align) for source in [x] * plain + [x.t()] * transposed]
    return ops.quantize(tier, x, cast, plain, transposed, align)
