"""The matmuls of stacked experts. Each program finds its group on the device, so the host never reads the offsets."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels import devices
from fp8bridge.kernels.devices import Gpu
from fp8bridge.kernels.gpu import elementwise, products, tiles
from fp8bridge.kernels.gpu.codes import as_float, decode
from fp8bridge.kernels.gpu.launch import launch
from fp8bridge.kernels.gpu.products import scaled_product, tile_of
from fp8bridge.kernels.scaling import (
    BLOCK_WIDTH,
    E5M2,
    FEW_TOKENS,
    MATMUL_WIDTHS,
    Scaled,
    Stack,
    block_count,
    with_contiguous_rows,
)

NAME = "triton, grouped"
_TAIL_PROGRAMS = 1024
_GROUP, _OUTER_GROUP = 16, 32
_SCALE_SIZES = ["scale_step", "b_down", "b_across", "b_height"]


@triton.jit
def _find_tile(
    ends, count, tokens, columns, COUNT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr
):
    """Returns this program's expert, its first row, the end of that expert's rows or else 0, and its first column."""
    tiles_across = tl.cdiv(columns, WIDTH)
    tile_r, tile_c = tile_of(tl.program_id(0), tl.num_programs(0) // tiles_across, tiles_across, GROUP)
    groups = tl.arange(0, COUNT)
    # Clamped, so that wrong offsets cannot reach outside the tokens. Those past the last group are one more, of zeros.
    starts = tl.maximum(tl.load(ends + groups - 1, mask=(groups > 0) & (groups <= count), other=0), 0)
    stops = tl.minimum(tl.load(ends + groups, mask=groups < count, other=0), tokens)
    stops = tl.where(groups == count, tokens, stops)
    counts = (tl.maximum(stops - starts, 0) + HEIGHT - 1) // HEIGHT
    tile = tile_r - (tl.cumsum(counts, 0) - counts)
    is_mine = (tile >= 0) & (tile < counts)
    expert, top = tl.sum(tl.where(is_mine, groups, 0), 0), tl.sum(tl.where(is_mine, starts + tile * HEIGHT, 0), 0)
    return expert.to(tl.int64), top, tl.sum(tl.where(is_mine, stops, 0), 0), tile_c * WIDTH


@triton.jit(do_not_specialize=["a_down", "a_across", *_SCALE_SIZES, "count", "tokens"])
def _grouped_matmul(
    a, a_scales, b, b_scales, ends, out, a_stride, a_down, a_across,
    b_step, b_stride, b_inner_stride, scale_step, b_down, b_across, b_height, count, tokens, columns, inner,
    A_E5M2: tl.constexpr, B_E5M2: tl.constexpr, A_WIDTH: tl.constexpr, B_WIDTH: tl.constexpr, MX: tl.constexpr,
    ONE_B_SCALE: tl.constexpr, RAGGED: tl.constexpr, FP8_CORES: tl.constexpr, FNUZ: tl.constexpr, PACKED: tl.constexpr,
    DEPTH: tl.constexpr, COUNT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    expert, top, stop, left = _find_tile(ends, count, tokens, columns, COUNT, HEIGHT, WIDTH, GROUP)
    if stop > 0:
        r, c = top + tl.arange(0, HEIGHT), left + tl.arange(0, WIDTH)
        # Rows and columns past the end repeat others, and are never stored.
        rows, outputs = tl.minimum(r, stop - 1).to(tl.int64), c % columns
        total = scaled_product(
            a + rows * a_stride, a_scales + rows * a_down, a_across,
            b + expert * b_step + outputs.to(tl.int64) * b_stride,
            b_scales + expert * scale_step + (left if ONE_B_SCALE else outputs) // b_height * b_down, b_across,
            b_inner_stride, tl.where(expert < count, inner, 0),
            A_E5M2, B_E5M2, A_WIDTH, B_WIDTH, MX, ONE_B_SCALE, RAGGED, FP8_CORES, FNUZ, PACKED, DEPTH,
        )  # fmt: skip
        inside = (r[:, None] < stop) & (c[None, :] < columns)
        tl.store(out + r[:, None].to(tl.int64) * columns + c[None, :], total, mask=inside)


@triton.jit(do_not_specialize=[*_SCALE_SIZES, "b_width", "count", "tokens"])
def _grouped_weight_only(
    a, b, b_scales, ends, out, a_stride,
    b_step, b_stride, b_inner_stride, scale_step, b_down, b_across, b_height, b_width, count, tokens, columns, inner,
    E5M2: tl.constexpr, FINE: tl.constexpr, ONE_ROW: tl.constexpr, PRECISION: tl.constexpr, PACKED: tl.constexpr,
    DEPTH: tl.constexpr, COUNT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """FINE: the weight's scales change within a step, so they go onto the weight. ONE_ROW: all outputs share them."""
    expert, top, stop, left = _find_tile(ends, count, tokens, columns, COUNT, HEIGHT, WIDTH, GROUP)
    if stop > 0:
        r, c, k = top + tl.arange(0, HEIGHT), left + tl.arange(0, WIDTH), tl.arange(0, DEPTH)
        rows, outputs = tl.minimum(r, stop - 1).to(tl.int64), (c % columns).to(tl.int64)
        lefts = a + rows[:, None] * a_stride + k[None, :]
        rights = b + expert * b_step + outputs[None, :] * b_stride + k[:, None].to(tl.int64) * b_inner_stride
        scales = b_scales + expert * scale_step + outputs // b_height * b_down
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for start in range(0, tl.where(expert < count, inner, 0), DEPTH):
            x = tl.load(lefts, mask=k[None, :] < inner - start, other=0)
            weights = decode(tl.load(rights, mask=k[:, None] < inner - start, other=0), x.dtype, E5M2, PACKED)
            if FINE:
                along = (tl.minimum(start + k, inner - 1) // b_width * b_across)[:, None]
                if ONE_ROW:  # noqa: SIM108  Triton would build both sides of a conditional expression
                    scale = tl.load(b_scales + expert * scale_step + along)
                else:
                    scale = tl.load(scales[None, :] + along)
                total += tl.dot(x, (weights.to(tl.float32) * as_float(scale)).to(x.dtype), input_precision=PRECISION)
            else:
                scale = as_float(tl.load(scales + start // b_width * b_across))
                total += tl.dot(x, weights, input_precision=PRECISION) * scale[None, :]
            lefts += DEPTH
            rights += DEPTH * b_inner_stride
        inside = (r[:, None] < stop) & (c[None, :] < columns)
        tl.store(out + r[:, None].to(tl.int64) * columns + c[None, :], total, mask=inside)


@triton.jit(do_not_specialize=["a_down", "a_across", "b_down", "b_across", "rows"])
def _grouped_outer(
    a, a_scales, b, b_scales, ends, out, a_stride, a_down, a_across, b_stride, b_down, b_across, rows, columns,
    A_E5M2: tl.constexpr, B_E5M2: tl.constexpr, A_WIDTH: tl.constexpr, B_WIDTH: tl.constexpr, MX: tl.constexpr,
    ONE_B_SCALE: tl.constexpr, RAGGED: tl.constexpr, FP8_CORES: tl.constexpr, FNUZ: tl.constexpr, PACKED: tl.constexpr,
    DEPTH: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Each group is padded to whole strips."""
    group = tl.program_id(1)
    first = tl.load(ends + group - 1, mask=group > 0, other=0) // DEPTH * DEPTH
    tile_r, tile_c = tile_of(tl.program_id(0), tl.cdiv(rows, HEIGHT), tl.cdiv(columns, WIDTH), GROUP)
    r, c = tile_r * HEIGHT + tl.arange(0, HEIGHT), tile_c * WIDTH + tl.arange(0, WIDTH)
    total = scaled_product(
        a + (r % rows).to(tl.int64) * a_stride + first, a_scales + r % rows * a_down + first // A_WIDTH * a_across,
        a_across, b + (c % columns).to(tl.int64) * b_stride + first,
        b_scales + c % columns * b_down + first // B_WIDTH * b_across, b_across, 1, tl.load(ends + group) - first,
        A_E5M2, B_E5M2, A_WIDTH, B_WIDTH, MX, ONE_B_SCALE, RAGGED, FP8_CORES, FNUZ, PACKED, DEPTH,
    )  # fmt: skip
    out += (group.to(tl.int64) * rows + r[:, None]) * columns + c[None, :]
    tl.store(out, total, mask=(r[:, None] < rows) & (c[None, :] < columns))


@triton.jit(do_not_specialize=["count", "tokens"])
def _zero_tail(out, ends, count, tokens, columns, WIDTH: tl.constexpr):
    first = tl.maximum(tl.load(ends + count - 1), 0) + tl.program_id(0)
    for row in range(first, tokens, tl.num_programs(0)):
        for left in range(0, columns, WIDTH):
            c = left + tl.arange(0, WIDTH)
            tl.store(out + tl.full((WIDTH,), row, tl.int64) * columns + c, 0.0, mask=c < columns)


def zero_tail(out: Tensor, ends: Tensor) -> None:
    """Zeroes the rows past the last group."""
    launch(_zero_tail, (min(len(out), _TAIL_PROGRAMS),), (out, ends), len(ends), *out.shape, WIDTH=1024)


def matmul(a: Tensor | Scaled, b: Stack, ends: Tensor, dtype: torch.dtype) -> Tensor:
    gpu = devices.gpu_of(b.codes.device)
    if isinstance(a, Scaled) and b.block[1] not in MATMUL_WIDTHS:
        a = elementwise.dequantize(a, torch.float32)
    left = with_contiguous_rows(a.codes if isinstance(a, Scaled) else a)
    (tokens, inner), (count, columns, _) = left.shape, b.codes.shape
    many = "grouped/mx" if isinstance(a, Scaled) and products.is_mx(a.form(), b.form()) else "grouped/many"
    tile = tiles.tile("grouped/few" if tokens <= FEW_TOKENS * count else many, gpu.name)
    tile = tile._replace(width=min(tile.width, 64)) if left.dtype == torch.float32 else tile
    out = left.new_empty((tokens, columns), dtype=dtype)
    grid = ((tokens // tile.height + min(count + 1, tokens)) * block_count(columns, tile.width),)
    of_weights, sizes = (*b.codes.stride(), *b.scale.stride()[:2]), (count, tokens, columns, inner)
    of_weights += (b.scale.stride(2) * bool(b.block[1]), b.block[0] or columns)
    constants = {"COUNT": 1 << count.bit_length(), **_of_tile(tile, _GROUP)}
    if isinstance(a, Scaled):
        of_tokens = (left.stride(0), a.scale.stride(0) * bool(a.block[0]), a.scale.stride(1) * bool(a.block[1]))
        constants |= products.constants(a.form(), b.form(), inner, tile.width, gpu)
        tensors = (left, a.scale, b.codes, b.scale, ends, out)
        launch(_grouped_matmul, grid, tensors, *of_tokens, *of_weights, *sizes, **constants)
    else:
        constants |= _for_float_tokens(left.dtype, b, tile, gpu)
        of_both = (left.stride(0), *of_weights, b.block[1] or inner)
        launch(_grouped_weight_only, grid, (left, b.codes, b.scale, ends, out), *of_both, *sizes, **constants)
    return out


def _for_float_tokens(dtype: torch.dtype, b: Stack, tile: tiles.Tile, gpu: Gpu) -> dict[str, Any]:
    # In fp32 it is as exact to scale the weight, and Triton 3.1 crashes on the other form.
    is_fine = b.block[1] not in MATMUL_WIDTHS or dtype == torch.float32
    return {
        "E5M2": b.codes.dtype == E5M2,
        "FINE": is_fine,
        "ONE_ROW": not b.block[0],
        "PRECISION": gpu.precision(dtype),
        "PACKED": gpu.has_ptx,
        "DEPTH": min(32 if is_fine else b.block[1] or BLOCK_WIDTH, tile.depth // dtype.itemsize),
    }


def outer(a: Scaled, b: Scaled, ends: Tensor, dtype: torch.dtype) -> Tensor:
    gpu = devices.gpu_of(b.codes.device)
    out = a.codes.new_empty((len(ends), len(a.codes), len(b.codes)), dtype=dtype)
    left, right = with_contiguous_rows(a.codes), with_contiguous_rows(b.codes)
    count, rows, columns = out.shape
    tile = tiles.tile("grouped/mx" if products.is_mx(a.form(), b.form()) else "grouped/outer", gpu.name)
    launch(
        _grouped_outer,
        (block_count(rows, tile.height) * block_count(columns, tile.width), count),
        (left, a.scale, right, b.scale, ends, out),
        *(left.stride(0), *a.scale.stride(), right.stride(0), *b.scale.stride(), rows, columns),
        **products.constants(a.form(), b.form(), BLOCK_WIDTH, tile.width, gpu),
        **_of_tile(tile, _OUTER_GROUP),
    )
    return out


def _of_tile(tile: tiles.Tile, group: int) -> dict[str, Any]:
    return {
        "HEIGHT": tile.height,
        "WIDTH": tile.width,
        "GROUP": group,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
