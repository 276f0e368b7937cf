"""FP8 times FP8 with a scale for each block of the inner dimension. It can serve every recipe."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels.devices import Gpu
from fp8bridge.kernels.gpu import products, tiles
from fp8bridge.kernels.gpu.launch import Launch, scale_layout
from fp8bridge.kernels.gpu.products import scaled_product, tile_of
from fp8bridge.kernels.scaling import Matmul, Scaled, block_count

_GROUP = 16


@triton.jit(do_not_specialize=["a_down", "a_across", "b_down", "b_across", "rows"])
def _block_matmul(
    a, a_scales, b, b_scales, bias, out,
    a_stride, a_down, a_across, a_height, b_stride, b_down, b_across, b_height, rows, columns, inner,
    A_E5M2: tl.constexpr, B_E5M2: tl.constexpr, A_WIDTH: tl.constexpr, B_WIDTH: tl.constexpr, MX: tl.constexpr,
    ONE_B_SCALE: tl.constexpr, RAGGED: tl.constexpr, FP8_CORES: tl.constexpr, FNUZ: tl.constexpr, PACKED: tl.constexpr,
    DEPTH: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    tile_r, tile_c = tile_of(tl.program_id(0), tl.cdiv(rows, HEIGHT), tl.cdiv(columns, WIDTH), GROUP)
    r, c = tile_r * HEIGHT + tl.arange(0, HEIGHT), tile_c * WIDTH + tl.arange(0, WIDTH)
    # Rows past the end wrap around, which spares the loop a mask. They are never stored.
    total = scaled_product(
        a + (r % rows).to(tl.int64) * a_stride, a_scales + r % rows // a_height * a_down, a_across,
        b + (c % columns).to(tl.int64) * b_stride,
        b_scales + (tile_c * WIDTH if ONE_B_SCALE else c % columns) // b_height * b_down, b_across, 1, inner,
        A_E5M2, B_E5M2, A_WIDTH, B_WIDTH, MX, ONE_B_SCALE, RAGGED, FP8_CORES, FNUZ, PACKED, DEPTH,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + c % columns).to(tl.float32)[None, :]
    inside = (r[:, None] < rows) & (c[None, :] < columns)
    tl.store(out + r[:, None].to(tl.int64) * columns + c[None, :], total, mask=inside)


def plan(a: Scaled, b: Scaled, dtype: torch.dtype, gpu: Gpu) -> Matmul:
    (rows, inner), columns = a.codes.shape, b.codes.shape[0]
    many = "block_matmul/by_rows" if b.block[0] == 1 else "block_matmul/many"  # a scale per column takes registers
    many = "block_matmul/mx" if products.is_mx(a.form(), b.form()) else many
    tile = tiles.tile("block_matmul/few" if rows <= 64 else many, gpu.name)
    if rows <= 32 and gpu.least_height < tile.height:
        tile = tile._replace(height=16 if rows <= 16 else 32)
    multiply = Launch(
        _block_matmul,
        (block_count(rows, tile.height) * block_count(columns, tile.width),),
        *(a.codes.stride(0), *scale_layout(a), b.codes.stride(0), *scale_layout(b), rows, columns, inner),
        **products.constants(a.form(), b.form(), inner, tile.width, gpu),
        HEIGHT=tile.height,
        WIDTH=tile.width,
        GROUP=_GROUP,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )

    def run(a: Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
        out = a[0].new_empty(rows, columns, dtype=dtype)
        multiply(a[0], a[1], b[0], b[1], bias, out)
        return out

    return run
