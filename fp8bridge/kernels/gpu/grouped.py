"""The matmuls of stacked experts. Each program finds its group on the device, so the host never reads the offsets."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels.formats import BLOCK_WIDTH, E5M2, Scaled, Stack, block_count, with_contiguous_rows
from fp8bridge.kernels.gpu.block_matmul import operand
from fp8bridge.kernels.gpu.codes import decode
from fp8bridge.kernels.gpu.launch import PACKED, as_bytes, launch

_STRIP = tl.constexpr(BLOCK_WIDTH)


@triton.jit
def _grouped_matmul(
    a, a_stride, a_scales, a_down, a_across,
    b, b_step, b_stride, b_inner_stride, b_scales, scale_step, b_down, b_across, b_height, b_width,
    ends, count, out, tokens, columns, inner,
    A_E5M2: tl.constexpr, B_E5M2: tl.constexpr, HARDWARE: tl.constexpr, PACKED: tl.constexpr,
    COUNT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    groups = tl.arange(0, COUNT)
    # Clamped, so that wrong offsets cannot reach outside the tokens.
    starts = tl.maximum(tl.load(ends + groups - 1, mask=(groups > 0) & (groups < count), other=0), 0)
    stops = tl.minimum(tl.load(ends + groups, mask=groups < count, other=0), tokens)
    tiles = (tl.maximum(stops - starts, 0) + HEIGHT - 1) // HEIGHT
    tile = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
    is_mine = (tile >= 0) & (tile < tiles)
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
        for start in range(0, inner, DEPTH):
            left = tl.load(lefts, mask=k[None, :] < inner - start, other=0)
            right = tl.load(rights, mask=k[:, None] < inner - start, other=0)
            if a_scales is None:
                sums = tl.dot(left, decode(right, left.dtype, B_E5M2, PACKED), input_precision="tf32x3")
            else:
                sums = tl.dot(operand(left, A_E5M2, HARDWARE, PACKED), operand(right, B_E5M2, HARDWARE, PACKED))
                sums *= tl.load(a_scales + rows * a_down + start // _STRIP * a_across)[:, None]
            total += sums * tl.load(scales + start // b_width * b_across)[None, :]
            lefts += DEPTH
            rights += DEPTH * b_inner_stride
        inside = (r[:, None] < stop) & (c[None, :] < columns)
        tl.store(out + r[:, None].to(tl.int64) * columns + c[None, :], total, mask=inside)


@triton.jit
def _grouped_outer(
    a, a_stride, a_scales, a_down, a_across, b, b_stride, b_scales, b_down, b_across, ends, out, rows, columns,
    A_E5M2: tl.constexpr, B_E5M2: tl.constexpr, HARDWARE: tl.constexpr, PACKED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(2)
    first, stop = tl.load(ends + group - 1, mask=group > 0, other=0) // _STRIP, tl.load(ends + group) // _STRIP
    r, c = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    k = tl.arange(0, _STRIP)
    a += (r % rows)[:, None].to(tl.int64) * a_stride + k[None, :]
    b += (c % columns)[None, :].to(tl.int64) * b_stride + k[:, None]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for strip in range(first, stop):
        left, right = tl.load(a + strip * _STRIP), tl.load(b + strip * _STRIP)
        sums = tl.dot(operand(left, A_E5M2, HARDWARE, PACKED), operand(right, B_E5M2, HARDWARE, PACKED))
        a_scale = tl.load(a_scales + r % rows * a_down + strip * a_across)
        total += sums * a_scale[:, None] * tl.load(b_scales + c % columns * b_down + strip * b_across)[None, :]
    out += (group.to(tl.int64) * rows + r[:, None]) * columns + c[None, :]
    tl.store(out, total, mask=(r[:, None] < rows) & (c[None, :] < columns))


def matmul(a: Tensor | Scaled, b: Stack, ends: Tensor, out: Tensor, capability: int) -> None:
    left = with_contiguous_rows(as_bytes(a.codes) if isinstance(a, Scaled) else a)
    (tokens, inner), (count, columns, _) = left.shape, b.codes.shape
    a_scales: tuple[Tensor | None, int, int] = (None, 0, 0)
    if isinstance(a, Scaled):
        a_scales = (a.scale, a.scale.stride(0) * bool(a.block[0]), a.scale.stride(1) * bool(a.block[1]))
    height, width = (16, 32) if tokens <= 16 * count else (64, 64 if left.dtype == torch.float32 else 128)
    launch(
        _grouped_matmul,
        (tokens // height + min(count, tokens), block_count(columns, width)),
        *(left, left.stride(0), *a_scales),
        *(as_bytes(b.codes), *b.codes.stride(), b.scale, *b.scale.stride(), b.block[0] or columns, b.block[1] or inner),
        *(ends, count, out, tokens, columns, inner),
        A_E5M2=isinstance(a, Scaled) and a.codes.dtype == E5M2,
        B_E5M2=b.codes.dtype == E5M2,
        HARDWARE=capability >= 89,
        PACKED=PACKED,
        COUNT=max(triton.next_power_of_2(count), 2),
        HEIGHT=height,
        WIDTH=width,
        DEPTH=min(b.block[1] or BLOCK_WIDTH, BLOCK_WIDTH // left.itemsize),
        num_warps=4,
        num_stages=3,
    )


def outer(a: Scaled, b: Scaled, ends: Tensor, out: Tensor, capability: int) -> None:
    left, right = (with_contiguous_rows(as_bytes(each.codes)) for each in (a, b))
    (count, rows, columns), height, width = out.shape, 64, 128
    launch(
        _grouped_outer,
        (block_count(rows, height), block_count(columns, width), count),
        *(left, left.stride(0), a.scale, *a.scale.stride()),
        *(right, right.stride(0), b.scale, *b.scale.stride()),
        *(ends, out, rows, columns),
        A_E5M2=a.codes.dtype == E5M2,
        B_E5M2=b.codes.dtype == E5M2,
        HARDWARE=capability >= 89,
        PACKED=PACKED,
        HEIGHT=height,
        WIDTH=width,
        num_warps=4,
        num_stages=3,
    )
