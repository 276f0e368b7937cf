"""FP8 times FP8 with a scale for each 128 of the inner dimension. Without FP8 tensor cores it serves every recipe."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels.formats import BLOCK_WIDTH, E5M2, Scaled, block_count, with_contiguous_rows
from fp8bridge.kernels.gpu.codes import decode
from fp8bridge.kernels.gpu.launch import PACKED, as_bytes, launch, scale_arguments

_DEPTH = tl.constexpr(BLOCK_WIDTH)
_GROUP = tl.constexpr(16)  # rows of tiles that run together, and so share their operands in the L2 cache


@triton.jit
def operand(codes, E5M2: tl.constexpr, HARDWARE: tl.constexpr, PACKED: tl.constexpr):
    if HARDWARE:
        values = codes.to(tl.float8e5 if E5M2 else tl.float8e4nv, bitcast=True)
    else:
        values = decode(codes, tl.float16, E5M2, PACKED)
    return values


@triton.jit
def _block_matmul(
    a, a_stride, a_scales, a_down, a_across, a_height,
    b, b_stride, b_scales, b_down, b_across, b_height,
    bias, out, rows, columns, inner,
    A_E5M2: tl.constexpr, B_E5M2: tl.constexpr, ONE_B_SCALE: tl.constexpr, RAGGED: tl.constexpr,
    HARDWARE: tl.constexpr, PACKED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    group_tiles = _GROUP * tl.cdiv(columns, WIDTH)
    first = tl.program_id(0) // group_tiles * _GROUP
    group_height = tl.minimum(tl.cdiv(rows, HEIGHT) - first, _GROUP)
    tile_r = first + tl.program_id(0) % group_tiles % group_height
    tile_c = tl.program_id(0) % group_tiles // group_height
    r, c, k = tile_r * HEIGHT + tl.arange(0, HEIGHT), tile_c * WIDTH + tl.arange(0, WIDTH), tl.arange(0, _DEPTH)

    # Rows past the end wrap around, which spares the loop a mask. They are never stored.
    a += (r % rows)[:, None].to(tl.int64) * a_stride + k[None, :]
    b += (c % columns)[None, :].to(tl.int64) * b_stride + k[:, None]
    a_scales += r % rows // a_height * a_down
    b_scales += (tile_c * WIDTH if ONE_B_SCALE else c % columns) // b_height * b_down
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(tl.cdiv(inner, _DEPTH)):
        if RAGGED:
            left = tl.load(a, mask=k[None, :] < inner - step * _DEPTH, other=0)
            right = tl.load(b, mask=k[:, None] < inner - step * _DEPTH, other=0)
        else:
            left, right = tl.load(a), tl.load(b)
        a_scale, b_scale = tl.load(a_scales + step * a_across), tl.load(b_scales + step * b_across)
        sums = tl.dot(operand(left, A_E5M2, HARDWARE, PACKED), operand(right, B_E5M2, HARDWARE, PACKED))
        if ONE_B_SCALE:
            total += sums * (a_scale * b_scale)[:, None]
        else:
            total += sums * a_scale[:, None] * b_scale[None, :]
        a += _DEPTH
        b += _DEPTH

    if bias is not None:
        total += tl.load(bias + c % columns).to(tl.float32)[None, :]
    inside = (r[:, None] < rows) & (c[None, :] < columns)
    tl.store(out + r[:, None].to(tl.int64) * columns + c[None, :], total, mask=inside)


def _tile(rows: int, capability: int) -> tuple[int, int, int, int]:
    """Rows, columns, warps and pipeline stages."""
    if rows <= 64:
        return 64, 32, 4, 4
    return (128, 128, 8, 4) if capability == 90 else (64, 128, 4, 3)


def matmul(a: Scaled, b: Scaled, bias: Tensor | None, dtype: torch.dtype, capability: int) -> Tensor:
    left, right = with_contiguous_rows(as_bytes(a.codes)), with_contiguous_rows(as_bytes(b.codes))
    (rows, inner), columns = left.shape, right.shape[0]
    out = left.new_empty((rows, columns), dtype=dtype)
    height, width, warps, stages = _tile(rows, capability)
    launch(
        _block_matmul,
        (block_count(rows, height) * block_count(columns, width),),
        *(left, left.stride(0), *scale_arguments(a)),
        *(right, right.stride(0), *scale_arguments(b)),
        *(bias, out, rows, columns, inner),
        A_E5M2=a.codes.dtype == E5M2,
        B_E5M2=b.codes.dtype == E5M2,
        ONE_B_SCALE=b.block[0] % width == 0,
        RAGGED=inner % BLOCK_WIDTH != 0,
        HARDWARE=capability >= 89,
        PACKED=PACKED,
        HEIGHT=height,
        WIDTH=width,
        num_warps=warps,
        num_stages=stages,
    )
    return out
