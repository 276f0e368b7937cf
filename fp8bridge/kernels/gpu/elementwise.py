"""The passes that measure nothing: encoding with a known amax, decoding, and turning codes around."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels import devices
from fp8bridge.kernels.devices import Gpu
from fp8bridge.kernels.gpu import tiles
from fp8bridge.kernels.gpu.codes import (
    as_float,
    decode,
    factor_and_scale,
    load_floats,
    load_tile,
    magnitude_bits,
    scaled_codes,
)
from fp8bridge.kernels.gpu.launch import FLOATS, launch
from fp8bridge.kernels.gpu.tiles import Tile
from fp8bridge.kernels.scaling import E5M2, Block, Cast, Scaled, allocate, block_count


@triton.jit
def _tile(columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """This program's rows, and its first column."""
    tiles_across = tl.cdiv(columns, WIDTH)
    return tl.program_id(0) // tiles_across * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(0) % tiles_across * WIDTH


@triton.jit(do_not_specialize=["amax_down", "amax_across", "scales_down", "scales_across"])
def _encode(
    x, amax, codes, scales, least_amax, rows, columns, down, across, width, amax_down, amax_across, scales_down,
    scales_across,
    BLOCK_HEIGHT: tl.constexpr, BLOCK_WIDTH: tl.constexpr, DTYPE: tl.constexpr, E5M2: tl.constexpr, RULE: tl.constexpr,
    HARDWARE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A tile is no wider than a block."""
    r, left = _tile(columns, HEIGHT, WIDTH)
    c = left + tl.arange(0, WIDTH)
    block_r, block_c = r // BLOCK_HEIGHT if BLOCK_HEIGHT else r * 0, left // BLOCK_WIDTH if BLOCK_WIDTH else 0
    most = tl.load(amax + block_r * amax_down + block_c * amax_across, mask=r < rows, other=0)
    factor, scale = factor_and_scale(magnitude_bits(most), least_amax, DTYPE, E5M2, RULE)
    values = load_floats(x, None, r, c, rows, columns, down, across, DTYPE, False)
    encoded = scaled_codes(values, factor[:, None], E5M2, RULE, HARDWARE)
    inside = (r[:, None] < rows) & (c[None, :] < width)
    tl.store(codes + r[:, None].to(tl.int64) * width + c[None, :], encoded, mask=inside)
    is_first = (r == block_r * BLOCK_HEIGHT) & (r < tl.where(left == block_c * BLOCK_WIDTH, rows, 0))
    tl.store(scales + block_r * scales_down + block_c * scales_across, scale, mask=is_first)


@triton.jit(do_not_specialize=["scales_down", "scales_across"])
def _dequantize(
    codes, scales, out, rows, columns, down, across, scales_down, scales_across,
    BLOCK_HEIGHT: tl.constexpr, BLOCK_WIDTH: tl.constexpr, E5M2: tl.constexpr, PACKED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    r, left = _tile(columns, HEIGHT, WIDTH)
    c = left + tl.arange(0, WIDTH)
    inside = (r[:, None] < rows) & (c[None, :] < columns)
    values = decode(load_tile(codes, r, c, rows, columns, down, across), tl.float16, E5M2, PACKED).to(tl.float32)
    if not E5M2:
        values = tl.where(tl.abs(values) > 448.0, float("nan"), values)
    scales += (r // BLOCK_HEIGHT if BLOCK_HEIGHT else r * 0)[:, None] * scales_down
    if BLOCK_WIDTH:
        scale = tl.load(scales + (c // BLOCK_WIDTH)[None, :] * scales_across, mask=inside)
    else:
        scale = tl.load(scales, mask=r[:, None] < rows)
    tl.store(out + r[:, None].to(tl.int64) * columns + c[None, :], values * as_float(scale), mask=inside)


@triton.jit
def _copy(codes, out, rows, columns, down, across, width, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    r, left = _tile(width, HEIGHT, WIDTH)
    c = left + tl.arange(0, WIDTH)
    inside = (r[:, None] < rows) & (c[None, :] < width)
    values = load_tile(codes, r, c, rows, columns, down, across)
    tl.store(out + r[:, None].to(tl.int64) * width + c[None, :], values, mask=inside)


def encodes(block: Block) -> bool:
    return block[1] % 16 == 0


def encode(x: Tensor, dtype: torch.dtype, amax: Tensor, cast: Cast, align: int, gpu: Gpu) -> Scaled:
    out = allocate(x, x.shape[0], x.shape[1], cast, align)
    tile = tiles.tile("elementwise" if x.stride(1) == 1 else "cast/whole", gpu.name)
    tile = tile._replace(width=min(tile.width, cast.block[1] & -cast.block[1] or tile.width))
    launch(
        _encode,
        _grid(x, tile),
        (x, amax, out.codes, out.scale),
        *(cast.least_amax, *x.shape, *x.stride(), out.codes.shape[1], *amax.stride(), *out.scale.stride()),
        BLOCK_HEIGHT=cast.block[0],
        BLOCK_WIDTH=cast.block[1],
        DTYPE=FLOATS[dtype],
        E5M2=cast.dtype == E5M2,
        RULE=cast.rule,
        HARDWARE=gpu.rounds_once,
        **_constants(tile),
    )
    return out


def dequantize(matrix: Scaled, dtype: torch.dtype) -> Tensor:
    (codes, scale, block), tile = matrix, tiles.DEFAULTS["elementwise"]
    out = codes.new_empty(codes.shape, dtype=dtype)
    launch(
        _dequantize,
        _grid(codes, tile),
        (codes, scale, out),
        *(*codes.shape, *codes.stride(), *scale.stride()),
        BLOCK_HEIGHT=block[0],
        BLOCK_WIDTH=block[1],
        E5M2=codes.dtype == E5M2,
        PACKED=devices.gpu_of(codes.device).has_ptx,
        **_constants(tile),
    )
    return out


def row_major(codes: Tensor, width: int) -> Tensor:
    out, tile = codes.new_empty((codes.shape[0], width)), tiles.DEFAULTS["transpose"]
    launch(_copy, _grid(out, tile), (codes, out), *codes.shape, *codes.stride(), width, **_constants(tile))
    return out


def _grid(x: Tensor, tile: Tile) -> tuple[int]:
    return (block_count(x.shape[0], tile.height) * block_count(x.shape[1], tile.width),)


def _constants(tile: Tile) -> dict[str, Any]:
    return {"HEIGHT": tile.height, "WIDTH": tile.width, "num_warps": tile.warps}
