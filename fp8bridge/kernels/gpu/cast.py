"""Fused amax, scale, cast and transposed copy.

Block scales take one pass over the matrix, and so do row scales without the transposed copy. A scale per tensor, or per
row and per column, takes one more before it, to find the amax.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels import formats
from fp8bridge.kernels.formats import PER_ROW, PER_STRIP, PER_TENSOR, PER_TILE, Cast, Scaled, allocate, block_count
from fp8bridge.kernels.gpu.codes import decode, encode, magnitude_bits
from fp8bridge.kernels.gpu.launch import PACKED, as_bytes, launch

BLOCKS = (PER_TENSOR, PER_ROW, PER_STRIP, PER_TILE)
_TENSOR, _ROW, _STRIP, _TILE = (tl.constexpr(index) for index in range(len(BLOCKS)))
_POWER_OF_TWO, _QUOTIENT = tl.constexpr(formats.POWER_OF_TWO), tl.constexpr(formats.QUOTIENT)
_PARTIALS = tl.constexpr(512)  # programs that each leave one amax: unlike atomics, that needs no zeroed buffer

# rows, columns, warps
_AMAX_TILE = (32, 256, 8)
_AXES_TILE = (128, 128, 8)
_CAST_TILES = {PER_TENSOR: (128, 64, 4), PER_ROW: (128, 64, 4), PER_STRIP: (128, 128, 8), PER_TILE: (128, 128, 8)}


@triton.jit
def _load_tile(x, r, c, rows, columns, down, across):
    inside = (r[:, None] < rows) & (c[None, :] < columns)
    return tl.load(x + r[:, None].to(tl.int64) * down + c[None, :].to(tl.int64) * across, mask=inside, other=0)


@triton.jit
def _choose(amax_bits, least_amax, dtype: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr):
    """The factor that `_apply` takes, and the scale."""
    amax = amax_bits.to(tl.float32, bitcast=True)
    amax = tl.where(amax < least_amax, least_amax, amax)
    largest = tl.full(amax.shape, 57344.0 if E5M2 else 448.0, tl.float32)
    if RULE == _QUOTIENT:
        least: tl.constexpr = 2.0**-24 if dtype == tl.float16 else 2.0**-126
        scale = tl.div_rn(amax, largest).to(dtype).to(tl.float32)
        scale = tl.where(scale < least, least, scale).to(tl.float32)
        factor = scale
    else:
        factor = tl.div_rn(largest, amax)
        if RULE == _POWER_OF_TWO:
            without_mantissa = (factor.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            factor = tl.where(amax_bits > 0x7F800000, factor, without_mantissa)
        scale = tl.div_rn(tl.full(amax.shape, 1.0, tl.float32), factor)
    return factor, scale


@triton.jit
def _apply(values, factor, E5M2: tl.constexpr, RULE: tl.constexpr, HARDWARE: tl.constexpr):
    if RULE == _QUOTIENT:
        values, factor = tl.broadcast(values, factor)
        scaled = tl.div_rn(values, factor)
    else:
        scaled = values * factor
    return encode(scaled, E5M2, HARDWARE)


@triton.jit
def _tensor_amax(x, partials, rows, columns, down, across, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    tiles_across = tl.cdiv(columns, WIDTH)
    most = tl.zeros((HEIGHT, WIDTH), tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, HEIGHT) * tiles_across, tl.num_programs(0)):
        r = tile // tiles_across * HEIGHT + tl.arange(0, HEIGHT)
        c = tile % tiles_across * WIDTH + tl.arange(0, WIDTH)
        most = tl.maximum(most, magnitude_bits(_load_tile(x, r, c, rows, columns, down, across).to(tl.float32)))
    tl.store(partials + tl.program_id(0), tl.max(most))


@triton.jit
def _axes_amax(x, amax, rows, columns, down, across, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """`amax` starts at zero, and gets that of each row, then that of each column."""
    tiles_across = tl.cdiv(columns, WIDTH)
    r = tl.program_id(0) // tiles_across * HEIGHT + tl.arange(0, HEIGHT)
    c = tl.program_id(0) % tiles_across * WIDTH + tl.arange(0, WIDTH)
    bits = magnitude_bits(_load_tile(x, r, c, rows, columns, down, across).to(tl.float32))
    tl.atomic_max(amax + r, tl.max(bits, 1), mask=r < rows, sem="relaxed")
    tl.atomic_max(amax + rows + c, tl.max(bits, 0), mask=c < columns, sem="relaxed")


@triton.jit
def _store_scales(scales, scale, r, rows, tile_r, tile_c, down, across, BLOCK: tl.constexpr):
    """Stores a tile's scales, unless another tile of the same block does."""
    if BLOCK == _TENSOR:
        tl.store(scales, scale, mask=tile_r + tile_c == 0)
    elif BLOCK == _ROW:
        tl.store(scales + r, scale, mask=r < tl.where(tile_c == 0, rows, 0))
    elif BLOCK == _STRIP:
        tl.store(scales + r * down + tile_c * across, scale, mask=r < rows)
    else:
        tl.store(scales + tile_r * down + tile_c * across, scale)


@triton.jit
def _cast_tiles(
    x, amax, partials, least_amax, rows, columns, down, across,
    codes, width, scales, scales_down, scales_across,
    codes_t, width_t, scales_t, scales_t_down, scales_t_across,
    BLOCK: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr, HARDWARE: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    # Backwards, because the amax pass has left the end of the matrix in the L2 cache.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    tile_r, tile_c = tile // tl.cdiv(columns, WIDTH), tile % tl.cdiv(columns, WIDTH)
    r, c = tile_r * HEIGHT + tl.arange(0, HEIGHT), tile_c * WIDTH + tl.arange(0, WIDTH)
    dtype: tl.constexpr = x.dtype.element_ty
    values = _load_tile(x, r, c, rows, columns, down, across).to(tl.float32)

    if BLOCK == _TENSOR or BLOCK == _TILE:
        if BLOCK == _TENSOR:
            index = tl.arange(0, _PARTIALS)
            most = tl.max(tl.load(amax + index, mask=index < partials, other=0))
        else:
            most = tl.max(magnitude_bits(values))
        factor, scale = _choose(most, least_amax, dtype, E5M2, RULE)
        encoded = _apply(values, factor, E5M2, RULE, HARDWARE)

    if codes is not None:
        if BLOCK == _ROW or BLOCK == _STRIP:
            most = tl.load(amax + r, mask=r < rows, other=0) if BLOCK == _ROW else tl.max(magnitude_bits(values), 1)
            factor, scale = _choose(most, least_amax, dtype, E5M2, RULE)
            encoded = _apply(values, factor[:, None], E5M2, RULE, HARDWARE)
        inside = (r[:, None] < rows) & (c[None, :] < width)
        tl.store(codes + r[:, None].to(tl.int64) * width + c[None, :], encoded, mask=inside)
        _store_scales(scales, scale, r, rows, tile_r, tile_c, scales_down, scales_across, BLOCK)

    if codes_t is not None:
        if BLOCK == _ROW or BLOCK == _STRIP:
            if BLOCK == _ROW:
                most = tl.load(amax + rows + c, mask=c < columns, other=0)
            else:
                most = tl.max(magnitude_bits(values), 0)
            factor, scale = _choose(most, least_amax, dtype, E5M2, RULE)
            encoded = _apply(values, factor[None, :], E5M2, RULE, HARDWARE)
        inside = (r[:, None] < width_t) & (c[None, :] < columns)
        tl.store(codes_t + c[None, :].to(tl.int64) * width_t + r[:, None], encoded, mask=inside)
        _store_scales(scales_t, scale, c, columns, tile_c, tile_r, scales_t_down, scales_t_across, BLOCK)


@triton.jit
def _cast_rows(
    x, least_amax, columns, down, codes, width, scales,
    E5M2: tl.constexpr, RULE: tl.constexpr, HARDWARE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = tl.load(x + row * down + c, mask=c < columns, other=0).to(tl.float32)
    factor, scale = _choose(tl.max(magnitude_bits(values)), least_amax, x.dtype.element_ty, E5M2, RULE)
    tl.store(codes + row * width + c, _apply(values, factor, E5M2, RULE, HARDWARE), mask=c < width)
    tl.store(scales + row, scale)


@triton.jit
def _dequantize(
    codes, scales, out, rows, columns, down, across, scales_down, scales_across,
    BLOCK_HEIGHT: tl.constexpr, BLOCK_WIDTH: tl.constexpr, E5M2: tl.constexpr, PACKED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    r = tl.program_id(0) // tl.cdiv(columns, WIDTH) * HEIGHT + tl.arange(0, HEIGHT)
    c = tl.program_id(0) % tl.cdiv(columns, WIDTH) * WIDTH + tl.arange(0, WIDTH)
    inside = (r[:, None] < rows) & (c[None, :] < columns)
    values = decode(_load_tile(codes, r, c, rows, columns, down, across), tl.float16, E5M2, PACKED).to(tl.float32)
    if not E5M2:
        values = tl.where(tl.abs(values) > 448.0, float("nan"), values)
    scales += (r // BLOCK_HEIGHT if BLOCK_HEIGHT else r * 0)[:, None] * scales_down
    if BLOCK_WIDTH:
        scale = tl.load(scales + (c // BLOCK_WIDTH)[None, :] * scales_across, mask=inside)
    else:
        scale = tl.load(scales, mask=r[:, None] < rows)
    tl.store(out + r[:, None].to(tl.int64) * columns + c[None, :], values * scale, mask=inside)


_LONGEST_ROW = 32768  # that one program holds in registers


def quantize(
    x: Tensor, cast: Cast, plain: bool, transposed: bool, align: int, hardware: bool, measured: Tensor | None = None
) -> list[Scaled]:
    """`measured` is the amax of the tensor or of each row, where the caller knows it."""
    (rows, columns), strides = x.shape, x.stride()
    first = allocate(x, rows, columns, cast, align) if plain else None
    second = allocate(x, columns, rows, cast, align) if transposed else None
    constants = {"E5M2": cast.dtype == formats.E5M2, "RULE": cast.rule, "HARDWARE": hardware}

    in_one_pass = measured is None and strides[1] == 1 and columns <= _LONGEST_ROW
    if cast.block == PER_ROW and first and not second and in_one_pass:
        width = 1 << (first.codes.shape[1] - 1).bit_length()
        arguments = (x, cast.least_amax, columns, strides[0], *_destination(first)[:3])
        launch(_cast_rows, (rows,), *arguments, **constants, WIDTH=width, num_warps=min(max(width // 1024, 1), 16))
        return [first]

    amax, partials = None, 0
    if measured is not None:
        amax, partials = measured.contiguous().view(torch.int32), 1
    elif cast.block == PER_TENSOR:
        partials = min(_tile_count(x, _AMAX_TILE), _PARTIALS.value)
        amax = x.new_empty(partials, dtype=torch.int32)
        launch(_tensor_amax, (partials,), x, amax, rows, columns, *strides, **_tile_constants(_AMAX_TILE))
    elif cast.block == PER_ROW:
        amax = x.new_zeros(rows + columns, dtype=torch.int32)
        grid = (_tile_count(x, _AXES_TILE),)
        launch(_axes_amax, grid, x, amax, rows, columns, *strides, **_tile_constants(_AXES_TILE))
    tile = _CAST_TILES[cast.block]
    arguments = (
        x,
        amax,
        partials,
        cast.least_amax,
        rows,
        columns,
        *strides,
        *_destination(first),
        *_destination(second),
    )
    constants |= {"BLOCK": BLOCKS.index(cast.block), **_tile_constants(tile)}
    launch(_cast_tiles, (_tile_count(x, tile),), *arguments, **constants)
    return [result for result in (first, second) if result]


def dequantize(matrix: Scaled, dtype: torch.dtype) -> Tensor:
    codes, scale, block = matrix
    out = codes.new_empty(codes.shape, dtype=dtype)
    tile = (32, 128, 4)
    arguments = (as_bytes(codes), scale, out, *codes.shape, *codes.stride(), *scale.stride(), *block)
    launch(
        _dequantize,
        (_tile_count(codes, tile),),
        *arguments,
        codes.dtype == formats.E5M2,
        PACKED,
        **_tile_constants(tile),
    )
    return out


def _destination(matrix: Scaled | None) -> tuple[Tensor | int | None, ...]:
    if matrix is None:
        return None, 0, None, 0, 0
    return as_bytes(matrix.codes), matrix.codes.shape[1], matrix.scale, *matrix.scale.stride()


def _tile_count(x: Tensor, tile: tuple[int, int, int]) -> int:
    return block_count(x.shape[0], tile[0]) * block_count(x.shape[1], tile[1])


def _tile_constants(tile: tuple[int, int, int]) -> dict[str, int]:
    return {"HEIGHT": tile[0], "WIDTH": tile[1], "num_warps": tile[2]}
