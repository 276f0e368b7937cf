"""Fused amax, scale, cast and transposed copy.

Block scales take one pass over the matrix, and so do row scales without the transposed copy. A scale per tensor, or per
row and per column, takes one more before it, to find the amax.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels import formats
from fp8bridge.kernels.devices import Gpu
from fp8bridge.kernels.formats import (
    PER_GROUP,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    PER_TILE,
    Cast,
    Scaled,
    allocator,
    block_count,
)
from fp8bridge.kernels.gpu import amax as amaxes
from fp8bridge.kernels.gpu import tiles
from fp8bridge.kernels.gpu.amax import AXIS_PARTS, TENSOR_PARTS
from fp8bridge.kernels.gpu.codes import load_floats, magnitude_bits, scaled_codes, scaling
from fp8bridge.kernels.gpu.launch import FLOATS, PACKED, Launch

BLOCKS = (PER_TENSOR, PER_ROW, PER_STRIP, PER_TILE, PER_GROUP)
_TENSOR, _ROW, _STRIP, _TILE, _GROUP = (tl.constexpr(index) for index in range(len(BLOCKS)))
_MX = tl.constexpr(formats.MX_WIDTH)
_LONGEST_ROW = 32768  # that one program holds in registers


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
def _largest_part(amax, parts, index, size):
    part = tl.arange(0, AXIS_PARTS)[:, None]
    return tl.max(
        tl.load(amax + part * size + index[None, :], mask=(part < parts) & (index[None, :] < size), other=0), 0
    )


@triton.jit
def _cast_groups(
    values, codes, scales, least_amax, r, left, rows, width, down, across,
    DTYPE: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr, HARDWARE: tl.constexpr,
):  # fmt: skip
    """Casts and stores a tile that has several blocks along each row."""
    HEIGHT: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    groups = tl.reshape(values, (HEIGHT, WIDTH // _MX, _MX))
    factor, scale = scaling(tl.max(magnitude_bits(groups), 2), least_amax, DTYPE, E5M2, RULE)
    encoded = tl.reshape(scaled_codes(groups, factor[:, :, None], E5M2, RULE, HARDWARE), (HEIGHT, WIDTH))
    r, c, g = r[:, None], left + tl.arange(0, WIDTH)[None, :], left // _MX + tl.arange(0, WIDTH // _MX)[None, :]
    tl.store(codes + r.to(tl.int64) * width + c, encoded, mask=(r < rows) & (c < width))
    tl.store(scales + r * down + g * across, scale, mask=(r < rows) & (g * _MX < width))


@triton.jit
def _cast_tiles(
    x, row_scales, amax, amax_t, codes, scales, codes_t, scales_t,
    least_amax, rows, columns, down, across, tiles_across, parts, parts_t,
    width, scales_down, scales_across, width_t, scales_t_down, scales_t_across,
    BLOCK: tl.constexpr, DTYPE: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr, HARDWARE: tl.constexpr,
    PACKED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    # Backwards, because the amax pass has left the end of the matrix in the L2 cache.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    tile_r, tile_c = tile // tiles_across, tile % tiles_across
    r, c = tile_r * HEIGHT + tl.arange(0, HEIGHT), tile_c * WIDTH + tl.arange(0, WIDTH)
    values = load_floats(x, row_scales, r, c, rows, columns, down, across, DTYPE, PACKED)

    if BLOCK == _TENSOR or BLOCK == _TILE:
        if BLOCK == _TENSOR:
            index = tl.arange(0, TENSOR_PARTS)
            most = tl.max(tl.load(amax + index, mask=index < parts, other=0))
        else:
            most = tl.max(magnitude_bits(values))
        factor, scale = scaling(most, least_amax, DTYPE, E5M2, RULE)
        encoded = scaled_codes(values, factor, E5M2, RULE, HARDWARE)

    if codes is not None and BLOCK == _GROUP:
        _cast_groups(
            values, codes, scales, least_amax, r, tile_c * WIDTH, rows, width, scales_down, scales_across,
            DTYPE, E5M2, RULE, HARDWARE,
        )  # fmt: skip
    elif codes is not None:
        if BLOCK == _ROW or BLOCK == _STRIP:
            most = _largest_part(amax, parts, r, rows) if BLOCK == _ROW else tl.max(magnitude_bits(values), 1)
            factor, scale = scaling(most, least_amax, DTYPE, E5M2, RULE)
            encoded = scaled_codes(values, factor[:, None], E5M2, RULE, HARDWARE)
        inside = (r[:, None] < rows) & (c[None, :] < width)
        tl.store(codes + r[:, None].to(tl.int64) * width + c[None, :], encoded, mask=inside)
        _store_scales(scales, scale, r, rows, tile_r, tile_c, scales_down, scales_across, BLOCK)

    if codes_t is not None and BLOCK == _GROUP:
        _cast_groups(
            tl.trans(values), codes_t, scales_t, least_amax, c, tile_r * HEIGHT, columns, width_t, scales_t_down,
            scales_t_across, DTYPE, E5M2, RULE, HARDWARE,
        )  # fmt: skip
    elif codes_t is not None:
        if BLOCK == _ROW or BLOCK == _STRIP:
            most = _largest_part(amax_t, parts_t, c, columns) if BLOCK == _ROW else tl.max(magnitude_bits(values), 0)
            factor, scale = scaling(most, least_amax, DTYPE, E5M2, RULE)
            encoded = scaled_codes(values, factor[None, :], E5M2, RULE, HARDWARE)
        inside = (r[:, None] < width_t) & (c[None, :] < columns)
        tl.store(codes_t + c[None, :].to(tl.int64) * width_t + r[:, None], encoded, mask=inside)
        _store_scales(scales_t, scale, c, columns, tile_c, tile_r, scales_t_down, scales_t_across, BLOCK)


@triton.jit
def _cast_rows(
    x, codes, scales, least_amax, columns, down, width,
    DTYPE: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr, HARDWARE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = tl.load(x + row * down + c, mask=c < columns, other=0).to(DTYPE).to(tl.float32)
    factor, scale = scaling(tl.max(magnitude_bits(values)), least_amax, DTYPE, E5M2, RULE)
    tl.store(codes + row * width + c, scaled_codes(values, factor, E5M2, RULE, HARDWARE), mask=c < width)
    tl.store(scales + row, scale)


def plan(
    x: Tensor, dtype: torch.dtype, cast: Cast, plain: bool, transposed: bool, align: int, gpu: Gpu,
    shared: tuple[int, int] | None = None,
) -> Callable[..., list[Scaled]]:  # fmt: skip
    """`x` is read as `dtype`. `shared` is a dimension that ranks split, and the most that one has of it."""
    (rows, columns), strides = x.shape, x.stride()
    first, second = allocator(rows, columns, cast, align), allocator(columns, rows, cast, align)
    constants: dict[str, Any] = {"DTYPE": FLOATS[dtype], "E5M2": cast.dtype == formats.E5M2, "RULE": cast.rule}
    constants["HARDWARE"] = gpu.rounds_once

    has_whole_rows = x.dtype in FLOATS and x.numel() and strides[1] == 1 and not (shared and shared[0] == 1)
    if cast.block == PER_ROW and not transposed and has_whole_rows and columns <= _LONGEST_ROW:
        width = 1 << (first.shape[1] - 1).bit_length()
        constants |= {"WIDTH": width, "num_warps": min(max(width // 1024, 1), 16)}
        cast_rows = Launch(_cast_rows, (rows,), cast.least_amax, columns, strides[0], first.shape[1], **constants)

        def in_one_pass(x: Tensor, *unused: object) -> list[Scaled]:
            out = first(x)
            cast_rows(x, out[0], out[1])
            return [out]

        return in_one_pass

    measure, parts = amaxes.plan(x, dtype, cast.block, plain, transposed, gpu, shared)
    tile = tiles.tile("cast/blocks" if cast.block[1] else "cast/whole", gpu.capability)
    down, across = max(block_count(rows, tile.height), 1), max(block_count(columns, tile.width), 1)
    cast_tiles = Launch(
        _cast_tiles,
        (down * across,),
        *(cast.least_amax, rows, columns, *strides, across, *parts),
        *(first.shape[1], *first.scale_strides, second.shape[1], *second.scale_strides),
        **constants,
        BLOCK=BLOCKS.index(cast.block),
        PACKED=PACKED,
        HEIGHT=tile.height,
        WIDTH=tile.width,
        num_warps=tile.warps,
    )

    def run(x: Tensor, row_scales: Tensor | None = None, maximum: Any = None) -> list[Scaled]:
        amax, amax_t = measure(x, row_scales, maximum) if measure else (None, None)
        if plain and transposed:
            out, out_t = first(x), second(x)
            cast_tiles(x, row_scales, amax, amax_t, out[0], out[1], out_t[0], out_t[1])
            return [out, out_t]
        out = first(x) if plain else second(x)
        cast_tiles(x, row_scales, amax, amax_t, *((*out[:2], None, None) if plain else (None, None, *out[:2])))
        return [out]

    return run
