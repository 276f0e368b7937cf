"""FP8 times FP8 with a scale for each block of the inner dimension. Without FP8 tensor cores it serves every recipe."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels.devices import Gpu
from fp8bridge.kernels.gpu import tiles
from fp8bridge.kernels.gpu.codes import as_float, decode
from fp8bridge.kernels.gpu.launch import PACKED, Launch, scale_layout
from fp8bridge.kernels.scaling import BLOCK_WIDTH, E5M2, Matmul, Scaled, block_count

_GROUP = tl.constexpr(16)  # rows of tiles that run together, and so share their operands in the L2 cache


@triton.jit
def operand(pointers, mask, E5M2: tl.constexpr, FP8_CORES: tl.constexpr, PACKED: tl.constexpr):
    """With FP8 tensor cores the pointers have an FP8 type. Bytes would take a detour through registers."""
    if mask is None:
        values = tl.load(pointers)
    elif FP8_CORES:
        values = tl.load(pointers, mask=mask, other=0.0)
    else:
        values = tl.load(pointers, mask=mask, other=0)
    if not FP8_CORES:
        values = decode(values, tl.float16, E5M2, PACKED)
    return values


@triton.jit
def _block_matmul(
    a, a_scales, b, b_scales, bias, out,
    a_stride, a_down, a_across, a_height, b_stride, b_down, b_across, b_height, rows, columns, inner,
    A_E5M2: tl.constexpr, B_E5M2: tl.constexpr, ONE_B_SCALE: tl.constexpr, RAGGED: tl.constexpr,
    FP8_CORES: tl.constexpr, PACKED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    A_STEPS: tl.constexpr, B_STEPS: tl.constexpr,
):  # fmt: skip
    group_tiles = _GROUP * tl.cdiv(columns, WIDTH)
    first = tl.program_id(0) // group_tiles * _GROUP
    group_height = tl.minimum(tl.cdiv(rows, HEIGHT) - first, _GROUP)
    tile_r = first + tl.program_id(0) % group_tiles % group_height
    tile_c = tl.program_id(0) % group_tiles // group_height
    r, c, k = tile_r * HEIGHT + tl.arange(0, HEIGHT), tile_c * WIDTH + tl.arange(0, WIDTH), tl.arange(0, DEPTH)

    # Rows past the end wrap around, which spares the loop a mask. They are never stored.
    a += (r % rows)[:, None].to(tl.int64) * a_stride + k[None, :]
    b += (c % columns)[None, :].to(tl.int64) * b_stride + k[:, None]
    a_scales += r % rows // a_height * a_down
    b_scales += (tile_c * WIDTH if ONE_B_SCALE else c % columns) // b_height * b_down
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(tl.cdiv(inner, DEPTH)):
        if RAGGED:
            left = operand(a, k[None, :] < inner - step * DEPTH, A_E5M2, FP8_CORES, PACKED)
            right = operand(b, k[:, None] < inner - step * DEPTH, B_E5M2, FP8_CORES, PACKED)
        else:
            left, right = operand(a, None, A_E5M2, FP8_CORES, PACKED), operand(b, None, B_E5M2, FP8_CORES, PACKED)
        a_scale = as_float(tl.load(a_scales + step // A_STEPS * a_across))
        b_scale = as_float(tl.load(b_scales + step // B_STEPS * b_across))
        sums = tl.dot(left, right)
        if ONE_B_SCALE:
            total += sums * (a_scale * b_scale)[:, None]
        else:
            total += sums * a_scale[:, None] * b_scale[None, :]
        a += DEPTH
        b += DEPTH

    if bias is not None:
        total += tl.load(bias + c % columns).to(tl.float32)[None, :]
    inside = (r[:, None] < rows) & (c[None, :] < columns)
    tl.store(out + r[:, None].to(tl.int64) * columns + c[None, :], total, mask=inside)


def plan(a: Scaled, b: Scaled, dtype: torch.dtype, gpu: Gpu) -> Matmul:
    (rows, inner), columns = a.codes.shape, b.codes.shape[0]
    tile = tiles.tile("block_matmul/few" if rows <= 64 else "block_matmul/many", gpu.capability)
    a_width, b_width = a.block[1] or BLOCK_WIDTH, b.block[1] or BLOCK_WIDTH
    depth = min(a_width, b_width)
    multiply = Launch(
        _block_matmul,
        (block_count(rows, tile.height) * block_count(columns, tile.width),),
        *(a.codes.stride(0), *scale_layout(a), b.codes.stride(0), *scale_layout(b), rows, columns, inner),
        A_E5M2=a.codes.dtype == E5M2,
        B_E5M2=b.codes.dtype == E5M2,
        ONE_B_SCALE=b.block[0] % tile.width == 0,
        RAGGED=inner % depth != 0,
        FP8_CORES=gpu.fp8_cores,
        PACKED=PACKED,
        HEIGHT=tile.height,
        WIDTH=tile.width,
        DEPTH=depth,
        A_STEPS=a_width // depth,
        B_STEPS=b_width // depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )

    def run(a: Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
        out = a[0].new_empty(rows, columns, dtype=dtype)
        multiply(a[0], a[1], b[0], b[1], bias, out)
        return out

    return run
