"""Float activations times FP8 weights: the bytes are decoded in registers, on their way to the tensor cores."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels import reference
from fp8bridge.kernels.devices import Gpu
from fp8bridge.kernels.gpu import elementwise, tiles
from fp8bridge.kernels.gpu.codes import as_float, decode
from fp8bridge.kernels.gpu.launch import Launch, scale_layout
from fp8bridge.kernels.gpu.tiles import Tile
from fp8bridge.kernels.scaling import E5M2, Matmul, Scaled, block_count, round_up

_MOST_SPLITS, _LEAST_STEPS = 8, 4  # fewer steps than that would not fill a program's pipeline
_SUMMED = 1024  # results per program of `_sum_splits`


@triton.jit(do_not_specialize=["down", "across", "tokens"])
def _weight_only(
    x, codes, scales, bias, out, x_stride, stride, down, across, height, tokens, rows, inner, span,
    E5M2: tl.constexpr, BLOCK: tl.constexpr, RAGGED: tl.constexpr, PRECISION: tl.constexpr, PACKED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, SLICES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes the transposed product, because the tensor cores take their first operand from registers.

    Each program sums `span` of the inner dimension into a result of its own, and its warps split that into SLICES.
    """
    t = tl.program_id(0) % tl.cdiv(tokens, TOKENS) * TOKENS + tl.arange(0, TOKENS)
    r = tl.program_id(0) // tl.cdiv(tokens, TOKENS) * ROWS + tl.arange(0, ROWS)
    depth = tl.arange(0, DEPTH)
    if SLICES > 1:
        slices = (tl.arange(0, SLICES) * DEPTH)[:, None, None]
        weight_r, weight_k = (r % rows)[None, :, None], slices + depth[None, None, :]
        token_t, token_k = t[None, None, :], slices + depth[None, :, None]
        total = tl.zeros((SLICES, ROWS, TOKENS), tl.float32)
    else:
        slices = 0
        weight_r, weight_k = (r % rows)[:, None], depth[None, :]
        token_t, token_k = t[None, :], depth[:, None]
        total = tl.zeros((ROWS, TOKENS), tl.float32)
    codes += weight_r.to(tl.int64) * stride + weight_k
    x += token_t.to(tl.int64) * x_stride + token_k
    present, first = token_t < tokens, tl.program_id(1) * span
    for offset in range(0, tl.minimum(span, inner - first), SLICES * DEPTH):
        start = first + offset
        if RAGGED:
            weights = tl.load(codes + start, mask=weight_k < inner - start, other=0)
            values = tl.load(x + start, mask=present & (token_k < inner - start), other=0)
        else:
            weights, values = tl.load(codes + start), tl.load(x + start, mask=present, other=0)
        weights = decode(weights, values.dtype, E5M2, PACKED)
        if BLOCK:
            scale = tl.load(
                scales + weight_r // height * down + tl.minimum(start + slices, inner - 1) // BLOCK * across
            )
            total += tl.dot(weights, values, input_precision=PRECISION) * as_float(scale)
        else:
            total = tl.dot(weights, values, total, input_precision=PRECISION)

    if SLICES > 1:  # noqa: SIM108  Triton would build both sides of a conditional expression
        sums = tl.sum(total, 0)
    else:
        sums = total
    if not BLOCK:
        sums *= as_float(tl.load(scales + r % rows // height * down))[:, None]
    places = (tl.program_id(1) * tokens + t)[None, :].to(tl.int64) * rows + r[:, None]
    inside = (r[:, None] < rows) & (t[None, :] < tokens)
    if tl.num_programs(1) > 1:
        tl.store(out.to(tl.pointer_type(tl.float32)) + places, sums, mask=inside)
    else:
        if bias is not None:
            sums += tl.load(bias + r % rows).to(tl.float32)[:, None]
        tl.store(out + places, sums, mask=inside)


@triton.jit(do_not_specialize=["count", "rows", "splits"])
def _sum_splits(parts, bias, out, count, rows, splits, SUMMED: tl.constexpr):
    """In a fixed order. Atomics would save this launch, but give other bits at each run."""
    index = tl.program_id(0) * SUMMED + tl.arange(0, SUMMED)
    total = tl.zeros((SUMMED,), tl.float32)
    for split in range(splits):
        total += tl.load(parts + split * count + index, mask=index < count)
    if bias is not None:
        total += tl.load(bias + index % rows).to(tl.float32)
    tl.store(out + index, total, mask=index < count)


def choose_tile(tokens: int, rows: int, dtype: torch.dtype, block: int, gpu: Gpu) -> Tile:
    """The table is for 16-bit inputs and a scale per row. `block` is the width of other scales."""
    case = tiles.weight_only_case(tokens, rows)
    # Next to an fp32 matmul, a copy costs little. And a Triton without batched dots crashes on the fp32 kernel.
    if case is None or (dtype == torch.float32 and (tokens > 64 or not gpu.batched_dot)):
        return tiles.DEQUANTIZE
    tile = tiles.tile(case, gpu.name)
    if tile.slices > 1 and not gpu.batched_dot:
        tile = tiles.WITHOUT_SLICES._replace(height=tile.height)
    if dtype == torch.float32:
        tile = tile._replace(height=min(tile.height, 32), depth=tile.depth // 2)
    return tile._replace(height=min(tile.height, 128), depth=min(tile.depth, block)) if block else tile


def plan(x: Tensor, weight: Scaled, dtype: torch.dtype, gpu: Gpu) -> Matmul:
    shape, (rows, inner), block = (*x.shape[:-1], len(weight.codes)), weight.codes.shape, weight.block[1]
    tokens, x_stride = x.numel() // inner, x.stride(0) if x.dim() == 2 else inner
    tile = choose_tile(tokens, rows, x.dtype, block, gpu)
    if not tile.height:
        return functools.partial(_on_a_float_copy, dtype)
    step, tile_count = tile.slices * tile.depth, block_count(rows, tile.width) * block_count(tokens, tile.height)
    wanted = max(min(tile.programs // tile_count, inner // (_LEAST_STEPS * step), _MOST_SPLITS), 1)
    span = round_up(block_count(inner, wanted), step)
    splits = block_count(inner, span)
    multiply = Launch(
        _weight_only,
        (tile_count, splits),
        *(x_stride, weight.codes.stride(0), *scale_layout(weight), tokens, rows, inner, span),
        E5M2=weight.codes.dtype == E5M2,
        BLOCK=block,
        RAGGED=inner % step != 0,
        PRECISION=gpu.precision(x.dtype),
        PACKED=gpu.has_ptx,
        TOKENS=tile.height,
        ROWS=tile.width,
        SLICES=tile.slices,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    count, keeps_dtype = tokens * rows, x.dtype == dtype
    add = Launch(_sum_splits, (block_count(count, _SUMMED),), count, rows, splits, SUMMED=_SUMMED)

    def run(x: Tensor, weight: Scaled, bias: Tensor | None) -> Tensor:
        out = x.new_empty(*shape) if keeps_dtype else x.new_empty(*shape, dtype=dtype)
        if splits == 1:
            multiply(x, weight[0], weight[1], bias, out)
        else:
            parts = x.new_empty(splits * count, dtype=torch.float32)
            multiply(x, weight[0], weight[1], bias, parts.view(dtype))  # so that one binary serves both
            add(parts, bias, out)
        return out

    return run


def _on_a_float_copy(dtype: torch.dtype, x: Tensor, weight: Scaled, bias: Tensor | None) -> Tensor:
    return reference.float_matmul(x, elementwise.dequantize(weight, x.dtype), bias, dtype)
