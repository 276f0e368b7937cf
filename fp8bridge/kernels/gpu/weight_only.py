"""Float activations times FP8 weights, for few tokens: the bytes are decoded in registers, and read only once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels.formats import E5M2, WHOLE, Scaled, block_count, with_contiguous_rows
from fp8bridge.kernels.gpu.codes import decode
from fp8bridge.kernels.gpu.launch import PACKED, as_bytes, launch, scale_arguments

MOST_TOKENS = 64


@triton.jit
def _weight_only(
    x, x_stride, codes, stride, scales, down, across, height, bias, out, tokens, rows, inner,
    E5M2: tl.constexpr, BLOCKED: tl.constexpr, RAGGED: tl.constexpr, PACKED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, SLICES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes the transposed product, because the tensor cores take their first operand from registers.

    The warps split the inner dimension into SLICES. A weight then fills the GPU with no sum across programs.
    """
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    t = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    slices, depth = tl.arange(0, SLICES) * DEPTH, tl.arange(0, DEPTH)
    weight_k, token_k = slices[:, None, None] + depth[None, None, :], slices[:, None, None] + depth[None, :, None]
    codes += (r % rows)[None, :, None].to(tl.int64) * stride + weight_k
    x += t[None, None, :].to(tl.int64) * x_stride + token_k
    scales += r % rows // height * down
    present = t[None, None, :] < tokens
    total = tl.zeros((SLICES, ROWS, TOKENS), tl.float32)
    for start in range(0, inner, SLICES * DEPTH):
        if RAGGED:
            weights = tl.load(codes + start, mask=weight_k < inner - start, other=0)
            values = tl.load(x + start, mask=present & (token_k < inner - start), other=0)
        else:
            weights, values = tl.load(codes + start), tl.load(x + start, mask=present, other=0)
        weights = decode(weights, values.dtype, E5M2, PACKED)
        if BLOCKED:
            block = tl.minimum(start + slices, inner - 1) // 128
            scale = tl.load(scales[None, :] + block[:, None] * across)
            total += tl.dot(weights, values, input_precision="tf32x3") * scale[:, :, None]
        else:
            total = tl.dot(weights, values, total, input_precision="tf32x3")

    sums = tl.sum(total, 0)
    if not BLOCKED:
        sums *= tl.load(scales)[:, None]
    if bias is not None:
        sums += tl.load(bias + r % rows).to(tl.float32)[:, None]
    tl.store(out + t[None, :].to(tl.int64) * rows + r[:, None], sums, mask=(r[:, None] < rows) & (t[None, :] < tokens))


def choose_tile(
    tokens: int, rows: int, dtype: torch.dtype, blocked: bool, capability: int
) -> tuple[int, int, int, int, int, int]:
    """Tokens, rows, slices, depth, warps and pipeline stages."""
    tile_tokens = 16 if tokens <= 16 else 32 if tokens <= 32 or dtype == torch.float32 else 64
    tile_rows = 16 if rows <= 2048 else 32
    depth = next(d for d in (128, 64, 32) if 4 * d * (tile_rows + tile_tokens * dtype.itemsize) <= 32 * 1024)
    return tile_tokens, tile_rows, 4, depth, 4, 4


def matmul(x: Tensor, weight: Scaled, bias: Tensor | None, dtype: torch.dtype, capability: int) -> Tensor:
    x, codes = with_contiguous_rows(x), with_contiguous_rows(as_bytes(weight.codes))
    (tokens, inner), rows = x.shape, codes.shape[0]
    out = x.new_empty((tokens, rows), dtype=dtype)
    tile_tokens, tile_rows, slices, depth, warps, stages = choose_tile(
        tokens, rows, x.dtype, weight.block[1] != WHOLE, capability
    )
    launch(
        _weight_only,
        (block_count(rows, tile_rows), block_count(tokens, tile_tokens)),
        *(x, x.stride(0), codes, codes.stride(0), *scale_arguments(weight), bias, out, tokens, rows, inner),
        E5M2=weight.codes.dtype == E5M2,
        BLOCKED=weight.block[1] != WHOLE,
        RAGGED=inner % (slices * depth) != 0,
        PACKED=PACKED,
        TOKENS=tile_tokens,
        ROWS=tile_rows,
        SLICES=slices,
        DEPTH=depth,
        num_warps=warps,
        num_stages=stages,
    )
    return out
