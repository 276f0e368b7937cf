"""Casts for a grouped matmul. Each group gets the codes that it would get alone, and `ends` stay on their device.

Tokens are sorted by group, and `ends` has the index after each group's last.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8bridge.kernels import casts, devices, miniatures, ops, plans, proofs, reference, self_tests
from fp8bridge.kernels.scaling import (
    BLOCK_WIDTH,
    PER_GROUP,
    PER_ROW,
    PER_STRIP,
    PER_TENSOR,
    WHOLE,
    Cast,
    Scaled,
    Stack,
    block_count,
    spread,
)

TOKEN_BLOCKS = (PER_TENSOR, PER_ROW, PER_STRIP, PER_GROUP)


class GroupedOperands(NamedTuple):
    rows: Scaled | None  # the tokens, with scales for each one. A scale that a group shares is repeated.
    columns: Scaled | None  # their transpose, with each group padded by zeros to whole strips, which have the scales
    padded_ends: Tensor | None  # of the groups in that


def operands(
    x: Tensor, plain: Cast | None, transposed: Cast | None, ends: Tensor, tokens: Tensor | None = None,
    factors: Tensor | None = None,
) -> GroupedOperands:  # fmt: skip
    """Of `x`, or of its rows `tokens`. `factors` has a row for each group, which its tokens are multiplied by."""
    if plain and transposed and plain != transposed:
        first = operands(x, plain, None, ends, tokens, factors)
        return operands(x, None, transposed, ends, tokens, factors)._replace(rows=first.rows)
    cast, sides = plain or transposed, (plain is not None, transposed is not None)
    if cast is None:
        return GroupedOperands(None, None, None)
    options = tokens is not None, factors is not None
    is_dense = cast.block[0] == 1 and not (transposed or any(options))  # the groups make no difference
    is_fused = not is_dense and cast.block in TOKEN_BLOCKS and casts.reads_directly(x, cast) and x.numel()
    if is_fused and _passes_self_test(x, cast, len(ends), *sides, *options):
        inputs = ends.to(torch.int32).contiguous(), tokens, None if factors is None else factors.contiguous()
        return GroupedOperands(*ops.kernels_of("gpu").quantize_groups(x, *inputs, cast, *sides))
    x = x.detach() if tokens is None else x.detach().index_select(0, tokens)
    if factors is not None:
        x = x.float() * factors[_groups(ends, len(x)).clamp(max=len(ends) - 1)]
    rows = _rows(x, cast, ends) if plain else None
    if transposed is None:
        return GroupedOperands(rows, None, None)
    padded = _padded_ends(ends)
    return GroupedOperands(rows, _columns(x, cast, ends, padded), padded)


def _passes_self_test(x: Tensor, cast: Cast, count: int, *options: bool) -> bool:
    sizes = 1 << (count - 1).bit_length(), miniatures.size(x.shape[1], self_tests.COLUMNS)
    return proofs.passes_self_test(
        "grouped cast", self_tests.quantize_groups, x.device, cast, x.dtype, *options, *sizes
    )


def stacks(weights: Tensor, plain: Cast | None, transposed: Cast | None) -> tuple[Stack | None, Stack | None]:
    """Of the experts and of their transposes, each if it has a cast."""
    if plain and transposed and plain != transposed:
        return stacks(weights, plain, None)[0], stacks(weights, None, transposed)[1]
    cast, sides = plain or transposed, (plain is not None, transposed is not None)
    assert cast is not None
    is_fused = cast.block in casts.FAST_BLOCKS and casts.reads_directly(weights, cast) and weights.numel()
    if is_fused and proofs.passes_self_test(
        "stacked cast", self_tests.quantize_stack, weights.device, cast, weights.dtype, *sides, miniatures.of(weights)
    ):
        key, plan = (plans.layout(weights), cast, sides), ops.kernels_of("gpu").plan_quantize
        results = (plans.KNOWN.get(key) or plans.remember(key, plan(weights, cast, *sides, 1)))(weights)
        return results[0] if sides[0] else None, results[-1] if sides[1] else None
    return stack(weights, cast) if plain else None, stack(weights.mT, cast) if transposed else None


def stack(weights: Tensor, cast: Cast) -> Stack:
    (count, size, width), height = weights.shape, cast.block[0]
    if weights.stride(2) != 1 and weights.stride(1) == 1 and height == cast.block[1]:
        return stack(weights.transpose(1, 2), cast).t()
    flat, down = weights.reshape(count * size, width), block_count(size, height)
    if height and size % height == 0:
        codes, scale, _ = casts.quantize(flat, cast)
        return Stack(codes.unflatten(0, (count, size)), scale.unflatten(0, (count, down)), cast.block)
    index = torch.arange(count * size, device=weights.device)
    codes, scale, _ = _shared_by_rows(flat, cast, index // size * down + index % size // (height or size), count * down)
    return Stack(codes.unflatten(0, (count, size)), scale.unflatten(0, (count, size))[:, :: height or size], cast.block)


def dequantize(weights: Stack, dtype: torch.dtype) -> Tensor:
    (_, size, width), (height, across) = weights.codes.shape, weights.block
    return (weights.codes.float() * spread(spread(weights.scale, 2, across, width), 1, height, size)).to(dtype)


def _rows(x: Tensor, cast: Cast, ends: Tensor) -> Scaled:
    if cast.block[0] == 1:
        return casts.quantize(x, cast)
    return _shared_by_rows(x, cast, _groups(ends, x.shape[0]), len(ends) + 1)


def _padded_ends(ends: Tensor) -> Tensor:
    sizes = ends - torch.nn.functional.pad(ends[:-1], (1, 0))
    if devices.tier(ends.device) == "gpu":  # torch's kernel asserts on an empty group, which ends the process
        sizes = sizes.clamp(min=1)
    return ((sizes + BLOCK_WIDTH - 1) // BLOCK_WIDTH * BLOCK_WIDTH).cumsum(0, dtype=torch.int32)


def _columns(x: Tensor, cast: Cast, ends: Tensor, padded: Tensor) -> Scaled:
    tokens = x.shape[0]
    strips = tokens // BLOCK_WIDTH + len(ends)  # enough for any sizes
    groups, length = _groups(ends, tokens), strips * BLOCK_WIDTH
    shifts = torch.nn.functional.pad(padded - ends, (1, 0))
    # Tokens past the last group go to one spare row.
    places = torch.where(groups < len(ends), torch.arange(tokens, device=x.device) + shifts[groups], length)
    spaced = x.new_zeros((length + 1, x.shape[1])).index_copy_(0, places, x.detach())[:length]
    if cast.block[1]:
        return casts.operands(spaced, None, cast)[1]  # type: ignore[return-value]
    amax = reference.block_amax(spaced, (BLOCK_WIDTH, WHOLE if cast.block[0] == WHOLE else 1))
    amax = _merged(amax, _groups(padded // BLOCK_WIDTH, strips), len(ends) + 1).expand(strips, x.shape[1])
    return casts.encode(spaced.t(), amax.t(), Cast(PER_STRIP, cast.dtype, cast.rule, cast.least_amax))


def _groups(ends: Tensor, count: int) -> Tensor:
    return torch.searchsorted(ends, torch.arange(count, dtype=ends.dtype, device=ends.device), right=True)


def _shared_by_rows(x: Tensor, cast: Cast, groups: Tensor, count: int) -> Scaled:
    block = (1, cast.block[1])
    amax = _merged(reference.block_amax(x.detach(), block), groups, count)
    return casts.encode(x, amax, Cast(block, cast.dtype, cast.rule, cast.least_amax))


def _merged(amax: Tensor, groups: Tensor, count: int) -> Tensor:
    """Each row becomes the maximum of those in its group."""
    index = groups[:, None].expand(amax.shape)
    return amax.new_zeros((count, amax.shape[1])).scatter_reduce(0, index, amax, "amax").gather(0, index)
