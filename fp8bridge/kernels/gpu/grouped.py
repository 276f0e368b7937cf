"""The matmuls of stacked experts. Each program finds its group on the device, so the host never reads the offsets."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels import devices
from fp8bridge.kernels.gpu import elementwise, tiles
from fp8bridge.kernels.gpu.block_matmul import operand
from fp8bridge.kernels.gpu.codes import as_float, decode
from fp8bridge.kernels.gpu.launch import PACKED, launch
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


@triton.jit
def _grouped_matmul(
    a, a_scales, b, b_scales, ends, out, a_stride, a_down, a_across,
    b_step, b_stride, b_inner_stride, scale_step, b_down, b_across, b_height, b_width, count, tokens, columns, inner,
    A_E5M2: tl.constexpr, B_E5M2: tl.constexpr, FP8_CORES: tl.constexpr, PACKED: tl.constexpr,
    FINE: tl.constexpr, ONE_ROW: tl.constexpr, COUNT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, A_WIDTH: tl.constexpr,
):  # fmt: skip
    """FINE: the weight's scales change within a step, so they go onto the weight. ONE_ROW: all outputs share them."""
    groups = tl.arange(0, COUNT)
    # Clamped, so that wrong offsets cannot reach outside the tokens. Those past the last group are one more, of zeros.
    starts = tl.maximum(tl.load(ends + groups - 1, mask=(groups > 0) & (groups <= count), other=0), 0)
    stops = tl.minimum(tl.load(ends + groups, mask=groups < count, other=0), tokens)
    stops = tl.where(groups == count, tokens, stops)
    counts = (tl.maximum(stops - starts, 0) + HEIGHT - 1) // HEIGHT
    tile = tl.program_id(0) - (tl.cumsum(counts, 0) - counts)
    is_mine = (tile >= 0) & (tile < counts)
    stop = tl.sum(tl.where(is_mine, stops, 0), 0)
    if stop > 0:
        expert = tl.sum(tl.where(is_mine, groups, 0), 0).to(tl.int64)
        r = tl.sum(tl.where(is_mine, starts + tile * HEIGHT, 0), 0) + tl.arange(0, HEIGHT)
        c, k = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH), tl.arange(0, DEPTH)
        # Rows and columns past the end repeat others, and are never stored.
        rows, outputs = tl.minimum(r, stop - 1).to(tl.int64), (c % columns).to(tl.int64)
        lefts = a + rows[:, None] * a_stride + k[None, :]
        rights = b + expert * b_step + outputs[None, :] * b_stride + k[:, None].to(tl.int64) * b_inner_stride
        scales = b_scales + expert * scale_step + outputs // b_height * b_down
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for start in range(0, tl.where(expert < count, inner, 0), DEPTH):
            if a_scales is None:
                left = tl.load(lefts, mask=k[None, :] < inner - start, other=0)
                right = tl.load(rights, mask=k[:, None] < inner - start, other=0)
                right = decode(right, left.dtype, B_E5M2, PACKED)
                if FINE:
                    along = (tl.minimum(start + k, inner - 1) // b_width * b_across)[:, None]
                    if ONE_ROW:
                        scale = tl.load(b_scales + expert * scale_step + along)
                    else:
                        scale = tl.load(scales[None, :] + along)
                    right = (right.to(tl.float32) * as_float(scale)).to(left.dtype)
                sums = tl.dot(left, right, input_precision="tf32x3")
            else:
                left = operand(lefts, k[None, :] < inner - start, A_E5M2, FP8_CORES, PACKED)
                sums = tl.dot(left, operand(rights, k[:, None] < inner - start, B_E5M2, FP8_CORES, PACKED))
                sums *= as_float(tl.load(a_scales + rows * a_down + start // A_WIDTH * a_across))[:, None]
            if not FINE:
                sums *= as_float(tl.load(scales + start // b_width * b_across))[None, :]
            total += sums
            lefts += DEPTH
            rights += DEPTH * b_inner_stride
        inside = (r[:, None] < stop) & (c[None, :] < columns)
        tl.store(out + r[:, None].to(tl.int64) * columns + c[None, :], total, mask=inside)


@triton.jit
def _grouped_outer(
    a, a_scales, b, b_scales, ends, out, a_stride, a_down, a_across, b_stride, b_down, b_across, rows, columns,
    A_E5M2: tl.constexpr, B_E5M2: tl.constexpr, FP8_CORES: tl.constexpr, PACKED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(2)
    first, stop = tl.load(ends + group - 1, mask=group > 0, other=0) // STRIP, tl.load(ends + group) // STRIP
    r, c = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    k = tl.arange(0, STRIP)
    a += (r % rows)[:, None].to(tl.int64) * a_stride + k[None, :]
    b += (c % columns)[None, :].to(tl.int64) * b_stride + k[:, None]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for strip in range(first, stop):
        left = operand(a + strip * STRIP, None, A_E5M2, FP8_CORES, PACKED)
        sums = tl.dot(left, operand(b + strip * STRIP, None, B_E5M2, FP8_CORES, PACKED))
        a_scale = as_float(tl.load(a_scales + r % rows * a_down + strip * a_across))
        b_scale = as_float(tl.load(b_scales + c % columns * b_down + strip * b_across))
        total += sums * a_scale[:, None] * b_scale[None, :]
    out += (group.to(tl.int64) * rows + r[:, None]) * columns + c[None, :]
    tl.store(out, total, mask=(r[:, None] < rows) & (c[None, :] < columns))


@triton.jit
def _zero_tail(out, ends, count, tokens, columns, WIDTH: tl.constexpr):
    first = tl.maximum(tl.load(ends + count - 1), 0) + tl.program_id(0)
    for row in range(first, tokens, tl.num_programs(0)):
        for left in range(0, columns, WIDTH):
            c = left + tl.arange(0, WIDTH)
            tl.store(out + tl.full((WIDTH,), row, tl.int64) * columns + c, 0.0, mask=c < columns)


def zero_tail(out: Tensor, ends: Tensor) -> None:
    """The rows past the last group."""
    launch(_zero_tail, (min(len(out), _TAIL_PROGRAMS),), (out, ends), len(ends), *out.shape, WIDTH=1024)


def matmul(a: Tensor | Scaled, b: Stack, ends: Tensor, dtype: torch.dtype) -> Tensor:
    gpu = devices.gpu(devices.capability(b.codes.device))
    is_fine = b.block[1] not in MATMUL_WIDTHS
    a = elementwise.dequantize(a, torch.float32) if is_fine and isinstance(a, Scaled) else a
    left = with_contiguous_rows(a.codes if isinstance(a, Scaled) else a)
    (tokens, inner), (count, columns, _) = left.shape, b.codes.shape
    is_fine |= left.dtype == torch.float32  # as exact there, and Triton 3.1 crashes on the other form
    a_scale, a_strides, a_width = None, (0, 0), BLOCK_WIDTH
    if isinstance(a, Scaled):
        a_width = a.block[1] or a_width
        a_scale, a_strides = a.scale, (a.scale.stride(0) * bool(a.block[0]), a.scale.stride(1) * bool(a.block[1]))
    tile = tiles.tile("grouped/few" if tokens <= FEW_TOKENS * count else "grouped/many", gpu.capability)
    out = left.new_empty((tokens, columns), dtype=dtype)
    width = min(tile.width, 64) if left.dtype == torch.float32 else tile.width
    launch(
        _grouped_matmul,
        (tokens // tile.height + min(count + 1, tokens), block_count(columns, width)),
        (left, a_scale, b.codes, b.scale, ends, out),
        *(left.stride(0), *a_strides, *b.codes.stride(), *b.scale.stride(), b.block[0] or columns, b.block[1] or inner),
        *(count, tokens, columns, inner),
        A_E5M2=left.dtype == E5M2,
        B_E5M2=b.codes.dtype == E5M2,
        FP8_CORES=gpu.fp8_cores and a_scale is not None,
        PACKED=PACKED,
        FINE=is_fine,
        ONE_ROW=not b.block[0],
        COUNT=1 << count.bit_length(),
        HEIGHT=tile.height,
        WIDTH=width,
        DEPTH=min(32 if is_fine else b.block[1] or BLOCK_WIDTH, tile.depth // left.itemsize, a_width),
        A_WIDTH=a_width,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def outer(a: Scaled, b: Scaled, ends: Tensor, dtype: torch.dtype) -> Tensor:
    gpu = devices.gpu(devices.capability(b.codes.device))
    out = a.codes.new_empty((len(ends), len(a.codes), len(b.codes)), dtype=dtype)
    left, right = with_contiguous_rows(a.codes), with_contiguous_rows(b.codes)
    (count, rows, columns), tile = out.shape, tiles.tile("block_matmul/many", gpu.capability)
    launch(
        _grouped_outer,
        (block_count(rows, tile.height), block_count(columns, tile.width), count),
        (left, a.scale, right, b.scale, ends, out),
        *(left.stride(0), *a.scale.stride(), right.stride(0), *b.scale.stride(), rows, columns),
        A_E5M2=a.codes.dtype == E5M2,
        B_E5M2=b.codes.dtype == E5M2,
        FP8_CORES=gpu.fp8_cores,
        PACKED=PACKED,
        HEIGHT=tile.height,
        WIDTH=tile.width,
        STRIP=a.block[1],
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
