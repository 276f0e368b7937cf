"""Plain torch kernels. They run on any device and define the right answer for the others."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels.protocol import Kernel, Operands, refusal_of_blocks
from fp8bridge.kernels.scaling import (
    E8M0,
    POWER_OF_TWO,
    QUOTIENT,
    ROUND_UP,
    WHOLE,
    Block,
    Cast,
    Scaled,
    Shard,
    block_count,
    element_scales,
    least_quotient,
    pad_codes,
    round_up,
    scales_as,
    spread,
    with_float_scales,
)


def quantize(x: Tensor, cast: Cast, align: int = 1, amax: Tensor | None = None) -> Scaled:
    largest = torch.finfo(cast.dtype).max
    scale, factor = scaling(block_amax(x, cast.block) if amax is None else amax, cast, x.dtype)
    factors = element_scales(factor, cast.block, x.shape)
    scaled = x.float() / factors if cast.rule == QUOTIENT else x.float() * factors
    # Unclamped, some torch versions cast past the largest code to NaN.
    codes = scaled.clamp(-largest, largest).to(cast.dtype).contiguous()
    return Scaled(pad_codes(codes, x.shape[0], round_up(x.shape[1], align)), scale.contiguous(), cast.block)


def operands(x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int) -> list[Scaled]:
    if not (plain and transposed and cast.block[0] == cast.block[1]):
        return [quantize(source, cast, align) for source in [x] * plain + [x.t()] * transposed]
    amax = block_amax(x, cast.block)
    return [quantize(x, cast, align, amax), quantize(x.t(), cast, align, amax.t())]


def measure(shard: Shard, block: Block, dtype: torch.dtype, out: Tensor) -> None:
    if not shard.data.numel():
        return
    (top, above), (left, before) = (
        divmod(at, size) if size else (0, 0) for at, size in zip(shard.start, block, strict=True)
    )
    x = torch.nn.functional.pad(shard.data, (before, 0, above, 0)) if above or before else shard.data
    bits = block_amax(x, block).to(dtype).float().abs().view(torch.int32)  # rounding may give NaN a sign
    grid = out[shard.offset :][: shard.grid[0] * shard.grid[1]].view(shard.grid)
    grid[top : top + bits.shape[0], left : left + bits.shape[1]] = bits


def scaling(amax: Tensor, cast: Cast, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each block's scale, and what its values of `dtype` are multiplied by, or under QUOTIENT divided by."""
    amax = amax.clamp(min=cast.least_amax)
    # Tensor by tensor: torch divides by a Python number through its reciprocal, which rounds twice.
    limit = torch.full_like(amax, torch.finfo(cast.dtype).max)
    if cast.rule == QUOTIENT:
        scale = (amax / limit).to(dtype).float().clamp(min=least_quotient(dtype))
        return scale, scale
    if cast.rule == ROUND_UP:
        bits = (amax / limit).view(torch.int32) & 0x7FFFFFFF
        # Any bit of the mantissa carries into the exponent. The least scale is a subnormal number.
        byte = torch.where(bits > 1 << 22, (bits.clamp(max=254 << 23) + 0x7FFFFF) >> 23, 0)
        byte = torch.where(amax.isnan(), 255, byte)
        return byte.to(E8M0), torch.where(byte == 0, 1.0, scales_as(((254 - byte) & 255).to(E8M0), torch.float32))
    factor = limit / amax
    if cast.rule == POWER_OF_TWO:
        without_mantissa = (factor.view(torch.int32) & 0x7F800000).view(torch.float32)
        factor = torch.where(factor.isnan(), factor, without_mantissa)
    return factor.reciprocal(), factor


def dequantize(matrix: Scaled, dtype: torch.dtype) -> Tensor:
    codes, scale, block = with_float_scales(matrix)
    return (codes.float() * element_scales(scale, block, codes.shape)).to(dtype)


def matmul(a: Tensor | Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`a @ b.T + bias`: multiplies the codes, sums in fp32, then scales, one block of the inner dimension at a time."""
    if not isinstance(a, Scaled):
        a = Scaled(a, a.new_ones((1, 1), dtype=torch.float32), (WHOLE, WHOLE))
    (rows, inner), columns = a.codes.shape, b.codes.shape[0]
    step = math.gcd(a.block[1], b.block[1]) or max(inner, 1)
    a_scale = spread(with_float_scales(a).scale, 0, a.block[0], rows)
    b_scale = spread(with_float_scales(b).scale, 0, b.block[0], columns)
    out = a.codes.new_zeros((rows, columns), dtype=torch.float32)
    with without_autocast(out.device):
        for start in range(0, inner, step):
            sums = a.codes[:, start : start + step].float() @ b.codes[:, start : start + step].float().t()
            out += sums * a_scale[:, start // (a.block[1] or inner), None] * b_scale[:, start // (b.block[1] or inner)]
    return (out if bias is None else out + bias).to(dtype)


class Reference(Kernel):
    name = "reference"
    needs_self_test = False

    def refusal(self, operands: Operands) -> str | None:
        return refusal_of_blocks(operands)

    def multiply(self, a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
        return matmul(a, b, bias, dtype)


def float_matmul(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`a @ b.T + bias` in the operands' own dtype."""
    with without_autocast(a.device):
        return torch.nn.functional.linear(a, b, None if bias is None else bias.to(a.dtype)).to(dtype)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else contextlib.nullcontext()


def block_amax(x: Tensor, block: Block) -> Tensor:
    down, across = block_count(x.shape[0], block[0]), block_count(x.shape[1], block[1])
    if x.numel() == 0:
        return x.new_zeros((down, across), dtype=torch.float32)
    height, width = block[0] or x.shape[0], block[1] or x.shape[1]
    margins = (0, across * width - x.shape[1], 0, down * height - x.shape[0])
    tiles = (torch.nn.functional.pad(x, margins) if margins[1] or margins[3] else x).reshape(
        down, height, across, width
    )
    if not x.is_cpu:  # in one pass, which the CPU does not vectorize
        amax: Tensor = torch.linalg.vector_norm(tiles, torch.inf, (1, 3), dtype=torch.float32)
        return amax
    return torch.maximum(tiles.amax((1, 3)).abs(), tiles.amin((1, 3)).abs()).float()  # with no copy of x
