"""The casts of tokens that are sorted by expert. They gather and pad as they read, so no float copy is made.

A program takes one strip of 128 tokens, which lies within one group. Tokens past the last group are not cast.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels import scaling
from fp8bridge.kernels.devices import Gpu
from fp8bridge.kernels.gpu import tiles
from fp8bridge.kernels.gpu.cast import BLOCKS, GROUP, ROW, TENSOR, cast_mx_groups
from fp8bridge.kernels.gpu.codes import factor_and_scale, magnitude_bits, scaled_codes
from fp8bridge.kernels.gpu.launch import FLOATS, launch
from fp8bridge.kernels.scaling import PER_GROUP, PER_STRIP, WHOLE, Cast, Scaled, allocate, block_count

_SIDE = tl.constexpr(scaling.BLOCK_WIDTH)  # of a tile


@triton.jit
def _strip(ends, count, rows, COUNT: tl.constexpr):
    """This program's group, its first row, the group's end or else -1, and the strip after each group's last."""
    groups = tl.arange(0, COUNT)
    # Clamped, so that wrong offsets cannot reach outside the tokens.
    starts = tl.maximum(tl.load(ends + groups - 1, mask=(groups > 0) & (groups < count), other=0), 0)
    stops = tl.minimum(tl.load(ends + groups, mask=groups < count, other=0), rows)
    strips = tl.where(groups < count, (tl.maximum(stops - starts, 1) + _SIDE - 1) // _SIDE, 0)
    last = tl.cumsum(strips, 0)
    strip = tl.program_id(0) - (last - strips)
    is_mine = (strip >= 0) & (strip < strips)
    group, first = tl.sum(tl.where(is_mine, groups, 0), 0), tl.sum(tl.where(is_mine, starts + strip * _SIDE, 0), 0)
    return group, first, tl.max(tl.where(is_mine, stops, -1), 0), last


@triton.jit
def _load(x, tokens, factors, group, r, c, stop, columns, down, across):
    if tokens is not None:  # noqa: SIM108  Triton would build both sides of a conditional expression
        source = tl.load(tokens + r, mask=r < stop, other=0)
    else:
        source = r
    inside = (r[:, None] < stop) & (c[None, :] < columns)
    x += source[:, None].to(tl.int64) * down + c[None, :].to(tl.int64) * across
    values = tl.load(x, mask=inside, other=0).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + group * columns + c, mask=c < columns, other=0)[None, :]
    return values


@triton.jit(do_not_specialize=["count", "rows"])
def _groups_amax(
    x, ends, tokens, factors, amax, count, rows, columns, down, across,
    BLOCK: tl.constexpr, COUNT: tl.constexpr, PLAIN: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """`amax` is zeroed. It has a place for each group, or else for each row and then for each group's columns."""
    group, first, stop, _ = _strip(ends, count, rows, COUNT)
    if stop > first:
        r, c = first + tl.arange(0, _SIDE), tl.program_id(1) * _SIDE + tl.arange(0, _SIDE)
        bits = magnitude_bits(_load(x, tokens, factors, group, r, c, stop, columns, down, across))
        if BLOCK == TENSOR:
            tl.atomic_max(amax + group, tl.max(bits), sem="relaxed")
        else:
            if PLAIN:
                tl.atomic_max(amax + r, tl.max(bits, 1), mask=r < stop, sem="relaxed")
            if TRANSPOSED:
                tl.atomic_max(amax + rows + group * columns + c, tl.max(bits, 0), mask=c < columns, sem="relaxed")


@triton.jit(do_not_specialize=["count", "rows", "scales_down", "scales_across", "scales_t_down", "scales_t_across"])
def _cast_groups(
    x, ends, tokens, factors, amax, codes, scales, codes_t, scales_t, padded_ends, count, rows, columns, down, across,
    least_amax, length, scales_down, scales_across, scales_t_down, scales_t_across,
    BLOCK: tl.constexpr, COUNT: tl.constexpr, DTYPE: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr,
    HARDWARE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Only MX blocks allow a tile that is less than a whole strip."""
    group, first, stop, last = _strip(ends, count, rows, COUNT)
    strip, tile_c, top = tl.program_id(0), tl.program_id(1), tl.program_id(2) * HEIGHT
    if padded_ends is not None:
        groups = tl.arange(0, COUNT)
        is_due = groups < tl.where(strip + tile_c + top == 0, count, 0)
        tl.store(padded_ends + groups, tl.minimum(last * _SIDE, length), mask=is_due)
    if stop >= 0:
        r, c = first + top + tl.arange(0, HEIGHT), tile_c * WIDTH + tl.arange(0, WIDTH)
        values = _load(x, tokens, factors, group, r, c, stop, columns, down, across)

        if codes is not None and BLOCK == GROUP:
            cast_mx_groups(
                values, codes, scales, least_amax, r, tile_c * WIDTH, stop, columns, scales_down, scales_across,
                DTYPE, E5M2, RULE, HARDWARE,
            )  # fmt: skip
        elif codes is not None:
            if BLOCK == TENSOR:
                most = tl.load(amax + group) + tl.zeros((_SIDE,), tl.int32)
            elif BLOCK == ROW:
                most = tl.load(amax + r, mask=r < stop, other=0)
            else:
                most = tl.max(magnitude_bits(values), 1)
            factor, scale = factor_and_scale(most, least_amax, DTYPE, E5M2, RULE)
            encoded = scaled_codes(values, factor[:, None], E5M2, RULE, HARDWARE)
            inside = (r[:, None] < stop) & (c[None, :] < columns)
            tl.store(codes + r[:, None].to(tl.int64) * columns + c[None, :], encoded, mask=inside)
            if BLOCK == TENSOR or BLOCK == ROW:
                tl.store(scales + r, scale, mask=r < tl.where(tile_c == 0, stop, 0))
            else:
                tl.store(scales + r * scales_down + tile_c * scales_across, scale, mask=r < stop)

        if codes_t is not None and BLOCK == GROUP:
            cast_mx_groups(
                tl.trans(values), codes_t, scales_t, least_amax, c, strip * _SIDE + top, columns, length,
                scales_t_down, scales_t_across, DTYPE, E5M2, RULE, HARDWARE,
            )  # fmt: skip
        elif codes_t is not None:
            if BLOCK == TENSOR:
                most = tl.load(amax + group) + tl.zeros((_SIDE,), tl.int32)
            elif BLOCK == ROW:
                most = tl.load(amax + rows + group * columns + c, mask=c < columns, other=0)
            else:
                most = tl.max(magnitude_bits(values), 0)
            factor, scale = factor_and_scale(most, least_amax, DTYPE, E5M2, RULE)
            encoded = scaled_codes(values, factor[None, :], E5M2, RULE, HARDWARE)
            places = c[None, :].to(tl.int64) * length + (strip * _SIDE + tl.arange(0, _SIDE))[:, None]
            tl.store(codes_t + places, encoded, mask=c[None, :] < columns)
            tl.store(scales_t + c * scales_t_down + strip * scales_t_across, scale, mask=c < columns)


def quantize(
    x: Tensor, ends: Tensor, tokens: Tensor | None, factors: Tensor | None, cast: Cast, plain: bool, transposed: bool,
    gpu: Gpu,
) -> tuple[Scaled | None, Scaled | None, Tensor | None]:  # fmt: skip
    """As `group_casts.operands`."""
    count, rows, columns = len(ends), len(x if tokens is None else tokens), x.shape[1]
    strips, has_blocks = rows // _SIDE.value + count, cast.block[1] != WHOLE  # enough for any sizes
    grid, length = (strips, block_count(columns, _SIDE.value)), strips * _SIDE.value
    inputs, sizes = (x, ends, tokens, factors), (count, rows, columns, *x.stride())
    constants: dict[str, Any] = {"BLOCK": BLOCKS.index(cast.block), "COUNT": max(1 << (count - 1).bit_length(), 2)}
    tile = tiles.tile("cast/mx" if cast.block == PER_GROUP else "cast/blocks", gpu.name)
    constants["num_warps"] = tile.warps

    amax = by_rows = by_columns = padded_ends = None
    if not has_blocks:
        amax = ends.new_zeros(count if cast.block[0] == WHOLE else rows + count * columns * transposed)
        launch(_groups_amax, grid, (*inputs, amax), *sizes, **constants, PLAIN=plain, TRANSPOSED=transposed)
    if plain:
        by_rows = allocate(x, rows, columns, cast._replace(block=(1, cast.block[1])))
    if transposed:
        by_columns = allocate(x, columns, length, cast if has_blocks else cast._replace(block=PER_STRIP), _SIDE.value)
        padded_ends = torch.empty_like(ends)
    outputs = [part for each in (by_rows, by_columns) for part in (each[:2] if each else (None, None))]
    strides = [step for each in (by_rows, by_columns) for step in (each.scale.stride() if each else (0, 0))]
    launch(
        _cast_groups,
        (strips, block_count(columns, tile.width), _SIDE.value // tile.height),
        (*inputs, amax, *outputs, padded_ends),
        *(*sizes, cast.least_amax, length, *strides),
        **constants,
        DTYPE=FLOATS[x.dtype if factors is None else torch.float32],
        E5M2=cast.dtype == scaling.E5M2,
        RULE=cast.rule,
        HARDWARE=gpu.rounds_once,
        HEIGHT=tile.height,
        WIDTH=tile.width,
    )
    return by_rows, by_columns, padded_ends
