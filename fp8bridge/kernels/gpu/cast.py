"""Fused amax, scale, cast and transposed copy.

Block scales take one pass over the matrix, and so do row scales without the transposed copy. A scale per tensor, or per
row and per column, takes one more before it, to find the amax.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels import scaling
from fp8bridge.kernels.devices import Gpu
from fp8bridge.kernels.gpu import amax as amaxes
from fp8bridge.kernels.gpu import tiles
from fp8bridge.kernels.gpu.amax import AXIS_PARTS, TENSOR_PARTS
from fp8bridge.kernels.gpu.codes import factor_and_scale, load_floats, magnitude_bits, scaled_codes
from fp8bridge.kernels.gpu.launch import FLOATS, Launch
from fp8bridge.kernels.scaling import (
    LONGEST_ROW,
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

BLOCKS = (PER_TENSOR, PER_ROW, PER_STRIP, PER_TILE, PER_GROUP)
TENSOR, ROW, STRIP, TILE, GROUP = (tl.constexpr(index) for index in range(len(BLOCKS)))
_MX = tl.constexpr(scaling.MX_WIDTH)
_SCALE_STRIDES = [f"{scales}_{way}" for scales in ("scales", "scales_t") for way in ("step", "down", "across")]


@triton.jit
def _store_scales(scales, scale, r, rows, tile_r, tile_c, down, across, BLOCK: tl.constexpr):
    """Stores a tile's scales, unless another tile of the same block does."""
    if BLOCK == TENSOR:
        tl.store(scales, scale, mask=tile_r + tile_c == 0)
    elif BLOCK == ROW:
        tl.store(scales + r, scale, mask=r < tl.where(tile_c == 0, rows, 0))
    elif BLOCK == STRIP:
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
def cast_mx_groups(
    values, codes, scales, least_amax, r, left, rows, width, down, across,
    DTYPE: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr, HARDWARE: tl.constexpr,
):  # fmt: skip
    """Casts and stores a tile that has several blocks along each row."""
    HEIGHT: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    groups = tl.reshape(values, (HEIGHT, WIDTH // _MX, _MX))
    factor, scale = factor_and_scale(tl.max(magnitude_bits(groups), 2), least_amax, DTYPE, E5M2, RULE)
    encoded = tl.reshape(scaled_codes(groups, factor[:, :, None], E5M2, RULE, HARDWARE), (HEIGHT, WIDTH))
    r, c, g = r[:, None], left + tl.arange(0, WIDTH)[None, :], left // _MX + tl.arange(0, WIDTH // _MX)[None, :]
    tl.store(codes + r.to(tl.int64) * width + c, encoded, mask=(r < rows) & (c < width))
    tl.store(scales + r * down + g * across, scale, mask=(r < rows) & (g * _MX < width))


@triton.jit(do_not_specialize=["tiles_across", "parts", "parts_t", *_SCALE_STRIDES])
def _cast_tiles(
    x, row_scales, amax, amax_t, codes, scales, codes_t, scales_t,
    least_amax, rows, columns, step, down, across, tiles_across, parts, parts_t,
    width, scales_step, scales_down, scales_across, width_t, scales_t_step, scales_t_down, scales_t_across,
    BLOCK: tl.constexpr, DTYPE: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr, HARDWARE: tl.constexpr,
    PACKED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    matrix = tl.program_id(1).to(tl.int64)  # of a stack
    x += matrix * step
    if amax is not None:
        amax += matrix * parts * (1 if BLOCK == TENSOR else rows)
    if amax_t is not None:
        amax_t += matrix * parts_t * columns
    if codes is not None:
        codes += matrix * rows * width
        scales += matrix * scales_step
    if codes_t is not None:
        codes_t += matrix * columns * width_t
        scales_t += matrix * scales_t_step

    # Backwards, because the amax pass has left the end of the matrix in the L2 cache.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    tile_r, tile_c = tile // tiles_across, tile % tiles_across
    r, c = tile_r * HEIGHT + tl.arange(0, HEIGHT), tile_c * WIDTH + tl.arange(0, WIDTH)
    values = load_floats(x, row_scales, r, c, rows, columns, down, across, DTYPE, PACKED)

    if BLOCK == TENSOR or BLOCK == TILE:
        if BLOCK == TENSOR:
            index = tl.arange(0, TENSOR_PARTS)
            most = tl.max(tl.load(amax + index, mask=index < parts, other=0))
        else:
            most = tl.max(magnitude_bits(values))
        factor, scale = factor_and_scale(most, least_amax, DTYPE, E5M2, RULE)
        encoded = scaled_codes(values, factor, E5M2, RULE, HARDWARE)

    if codes is not None and BLOCK == GROUP:
        cast_mx_groups(
            values, codes, scales, least_amax, r, tile_c * WIDTH, rows, width, scales_down, scales_across,
            DTYPE, E5M2, RULE, HARDWARE,
        )  # fmt: skip
    elif codes is not None:
        if BLOCK == ROW or BLOCK == STRIP:
            most = _largest_part(amax, parts, r, rows) if BLOCK == ROW else tl.max(magnitude_bits(values), 1)
            factor, scale = factor_and_scale(most, least_amax, DTYPE, E5M2, RULE)
            encoded = scaled_codes(values, factor[:, None], E5M2, RULE, HARDWARE)
        inside = (r[:, None] < rows) & (c[None, :] < width)
        tl.store(codes + r[:, None].to(tl.int64) * width + c[None, :], encoded, mask=inside)
        _store_scales(scales, scale, r, rows, tile_r, tile_c, scales_down, scales_across, BLOCK)

    if codes_t is not None and BLOCK == GROUP:
        cast_mx_groups(
            tl.trans(values), codes_t, scales_t, least_amax, c, tile_r * HEIGHT, columns, width_t, scales_t_down,
            scales_t_across, DTYPE, E5M2, RULE, HARDWARE,
        )  # fmt: skip
    elif codes_t is not None:
        if BLOCK == ROW or BLOCK == STRIP:
            most = _largest_part(amax_t, parts_t, c, columns) if BLOCK == ROW else tl.max(magnitude_bits(values), 0)
            factor, scale = factor_and_scale(most, least_amax, DTYPE, E5M2, RULE)
            encoded = scaled_codes(values, factor[None, :], E5M2, RULE, HARDWARE)
        inside = (r[:, None] < width_t) & (c[None, :] < columns)
        tl.store(codes_t + c[None, :].to(tl.int64) * width_t + r[:, None], encoded, mask=inside)
        _store_scales(scales_t, scale, c, columns, tile_c, tile_r, scales_t_down, scales_t_across, BLOCK)


@triton.jit
def _cast_rows(
    x, factors, codes, scales, least_amax, columns, down, width,
    DTYPE: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr, HARDWARE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = tl.load(x + row * down + c, mask=c < columns, other=0).to(DTYPE).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + c, mask=c < columns, other=0)
    factor, scale = factor_and_scale(tl.max(magnitude_bits(values)), least_amax, DTYPE, E5M2, RULE)
    tl.store(codes + row * width + c, scaled_codes(values, factor, E5M2, RULE, HARDWARE), mask=c < width)
    tl.store(scales + row, scale)


def plan(
    x: Tensor, dtype: torch.dtype, cast: Cast, plain: bool, transposed: bool, align: int, gpu: Gpu,
    shared: tuple[int, int] | None = None,
) -> Callable[..., list[Any]]:  # fmt: skip
    """`x`, a matrix or a stack, is read as `dtype`. `shared` is a dimension that ranks split, and its longest part."""
    if not transposed and not (shared and shared[0] == 1) and takes_whole_rows(x, cast):
        in_one_pass = plan_rows(x, dtype, cast, align, gpu)
        return lambda x, *unused: [in_one_pass(x, None)]

    count, rows, columns = x.shape if x.dim() == 3 else (1, *x.shape)
    strides = x.stride() if x.dim() == 3 else (0, *x.stride())
    forms = allocator(rows, columns, cast, align), allocator(columns, rows, cast, align)
    first, second = (each.stacked if x.dim() == 3 else each for each in forms)
    measure, parts = amaxes.plan(x, dtype, cast.block, plain, transposed, gpu, shared)
    case = "cast/mx" if cast.block == PER_GROUP else "cast/blocks" if cast.block[1] else "cast/whole"
    tile = tiles.tile(case, gpu.name)
    down, across = max(block_count(rows, tile.height), 1), max(block_count(columns, tile.width), 1)
    cast_tiles = Launch(
        _cast_tiles,
        (down * across, count),
        *(cast.least_amax, rows, columns, *strides, across, *parts),
        *(size for each in forms for size in (each.shape[1], math.prod(each.scale_shape), *each.scale_strides)),
        **_constants(dtype, cast, gpu),
        BLOCK=BLOCKS.index(cast.block),
        PACKED=gpu.has_ptx,
        HEIGHT=tile.height,
        WIDTH=tile.width,
        num_warps=tile.warps,
    )

    def run(x: Tensor, row_scales: Tensor | None = None, maximum: Any = None) -> list[Any]:
        amax, amax_t = measure(x, row_scales, maximum) if measure else (None, None)
        if plain and transposed:
            out, out_t = first(x), second(x)
            cast_tiles(x, row_scales, amax, amax_t, out[0], out[1], out_t[0], out_t[1])
            return [out, out_t]
        out = first(x) if plain else second(x)
        cast_tiles(x, row_scales, amax, amax_t, *((*out[:2], None, None) if plain else (None, None, *out[:2])))
        return [out]

    return run


def takes_whole_rows(x: Tensor, cast: Cast) -> bool:
    is_plain = x.dim() == 2 and x.dtype in FLOATS and x.numel() > 0 and x.stride(1) == 1
    return is_plain and cast.block == PER_ROW and x.shape[1] <= LONGEST_ROW


def plan_rows(x: Tensor, dtype: torch.dtype, cast: Cast, align: int, gpu: Gpu) -> Callable[[Tensor, Any], Scaled]:
    """The result takes `x`, and a factor for each column or None."""
    (rows, columns), allocate = x.shape, allocator(len(x), x.shape[1], cast, align)
    width = 1 << (allocate.shape[1] - 1).bit_length()
    constants = _constants(dtype, cast, gpu) | {"WIDTH": width, "num_warps": min(max(width // 1024, 1), 16)}
    cast_rows = Launch(_cast_rows, (rows,), cast.least_amax, columns, x.stride(0), allocate.shape[1], **constants)

    def run(x: Tensor, factors: Tensor | None) -> Scaled:
        out = allocate(x)
        cast_rows(x, factors, out[0], out[1])
        return out

    return run


def _constants(dtype: torch.dtype, cast: Cast, gpu: Gpu) -> dict[str, Any]:
    return {"DTYPE": FLOATS[dtype], "E5M2": cast.dtype == scaling.E5M2, "RULE": cast.rule, "HARDWARE": gpu.rounds_once}
