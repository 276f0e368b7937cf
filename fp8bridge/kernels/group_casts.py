"""Casts for a grouped matmul. Each group gets the codes that it would get alone, and `ends` stay on their device.

Tokens are sorted by group, and `ends` has the index after each group's last.
"""

import torch
from torch import Tensor

from fp8bridge.kernels import casts, reference
from fp8bridge.kernels.formats import BLOCK_WIDTH, PER_STRIP, WHOLE, Cast, Scaled, Stack, block_count, spread


def rows(x: Tensor, cast: Cast, ends: Tensor) -> Scaled:
    """Tokens, with scales for each one. A scale that a group shares is repeated."""
    if cast.block[0] == 1:
        return casts.quantize(x, cast)
    return _shared_by_rows(x, cast, _groups(ends, x.shape[0]), len(ends) + 1)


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


def padded_ends(ends: Tensor) -> Tensor:
    """The ends of the groups in `columns`."""
    sizes = ends - torch.nn.functional.pad(ends[:-1], (1, 0))
    return ((sizes + BLOCK_WIDTH - 1) // BLOCK_WIDTH * BLOCK_WIDTH).cumsum(0, dtype=torch.int32)


def columns(x: Tensor, cast: Cast, ends: Tensor) -> Scaled:
    """`x.T`, for a sum over tokens. Each group is padded with zeros to whole strips, which have the scales."""
    tokens, padded = x.shape[0], padded_ends(ends)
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
