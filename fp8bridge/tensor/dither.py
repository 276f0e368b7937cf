"""Rounding to one of a value's two neighbouring codes, by a threshold that depends only on its position.

A weight that came from FP8 lies on its codes, so the nearest code hides every update below half a gap. With thresholds
that are spread over the gap, an update of a hundredth of it moves a hundredth of the codes. They are the same at every
step, on every mesh and when the weight is stored, and they leave a value that lies on a code where it is.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.kernels import group_casts, reference
from fp8bridge.kernels.scaling import PER_TENSOR, Block, Cast, Scaled, Stack, grid, scales_as, spread
from fp8bridge.tensor import splits
from fp8bridge.tensor.splits import Split

_LEVELS = 2**14  # of the thresholds. The outermost stay clear of what fp32 arithmetic adds to a code.
_GOLDEN = 0x9E3779B1  # 2**32 over the golden ratio
_ELEMENTS_AT_ONCE = 2**26  # of a stack, which bounds the temporaries


class ForwardCast(NamedTuple):
    """Describes how a layer that trains rounds its weight, so that storing can give it the same codes."""

    cast: Cast
    dithers: bool
    dtype: torch.dtype | None = None  # that mixed precision gives the weight first
    amax: Tensor | None = None  # calibrated, in place of each block's own
    is_transposed: bool = False  # the matrix that is to be stored has a row for each input
    expert_amaxes: Sequence[Tensor | None] = ()  # of a stack, in place of `amax`

    def for_experts(self, indices: range) -> "ForwardCast":
        return self._replace(expert_amaxes=self.expert_amaxes[indices.start : indices.stop])

    def of_expert(self, index: int) -> "ForwardCast":
        return self._replace(amax=self.expert_amaxes[index]) if self.expert_amaxes else self

    def fits(self, stored: Cast) -> bool:
        """Returns whether a weight with that cast can hold these codes."""
        block = stored.block[::-1] if self.is_transposed else stored.block
        return (block, stored.dtype, stored.scale_dtype) == (self.cast.block, self.cast.dtype, self.cast.scale_dtype)

    def quantize(self, weight: Tensor) -> Scaled:
        values = (weight.t() if self.is_transposed else weight).detach().to(self.dtype or weight.dtype)
        amax = None if self.amax is None else self.amax.to(values.device, torch.float32)
        amax = None if amax is None else amax.reshape(grid(values.shape, self.cast.block))
        if self.dithers and not values.is_meta:
            out = quantize(values, self.cast, amax=amax)
        else:
            out = kernels.quantize(values, self.cast) if amax is None else kernels.encode(values, amax, self.cast)
        return out.t() if self.is_transposed else out


def quantize(weight: Tensor, cast: Cast, split: Split | None = None, amax: Tensor | None = None) -> Scaled:
    """Returns a weight's dithered codes under the cast's own scales. With a `split`, it is a collective."""
    weight = weight.detach()
    if amax is None:
        _, scale, block = splits.quantize(weight, cast, split)
    else:
        amax = amax.float().reshape(grid(weight.shape, cast.block))
        scale, block = reference.scaling(amax, cast, torch.float32)[0], cast.block
    start = (0, 0) if split is None else (0, split.start) if split.dim else (split.start, 0)
    along_rows = split.peers.maximum if split is not None and split.dim == 1 else None
    return Scaled(codes(weight, _by_element(scale, block, weight), cast.dtype, start, maximum=along_rows), scale, block)


def quantize_stack(weights: Tensor, cast: Cast) -> Stack:
    """Quantizes stacked experts, each as `quantize` would."""
    nearest: Any = group_casts.stacks(weights := weights.detach(), cast, None)[0]
    count = max(1, _ELEMENTS_AT_ONCE // math.prod(weights.shape[1:]))
    pairs = zip(weights.split(count), nearest.scale.split(count), strict=True)
    parts = [codes(some, _by_element(scale, cast.block, some), cast.dtype).view(torch.uint8) for some, scale in pairs]
    return Stack(torch.cat(parts).view(cast.dtype), nearest.scale, cast.block)


def straight_through(weight: Tensor, cast: Cast, split: Split | None, amax: Tensor | None = None) -> Tensor:
    """Returns floats that another library's cast gives the dithered codes. Their gradient goes to the weight."""
    return kernels.dequantize(quantize(weight, cast, split, amax), weight.dtype) + (weight - weight.detach())


def around(
    multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, cast: Cast | None, split: Split | None
) -> Tensor:
    """Runs another library's product on the dithered weight, or without a cast on the weight itself."""
    if cast is None:
        return multiply(x, weight)
    dithered = straight_through(weight, cast, split)
    out = multiply(x, dithered)
    if not torch.compiler.is_compiling():  # the graph would hold a float copy of each weight, which FSDP cannot free
        dithered.data = weight.data
    return out


def codes(
    values: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    start: tuple[int, int] = (0, 0),
    seed: int = 0,
    maximum: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Returns the codes of values. `start` is their first row and column, and `maximum` joins a row's shards."""
    info, device = torch.finfo(dtype), values.device
    gap = int(info.eps * 2**23)  # between two codes, in the last bits of an fp32
    bits = (values / scale).view(torch.int32)
    is_tuned = _tuned_rows(values, bits, gap)
    if maximum is not None:
        is_tuned = maximum(is_tuned.float()) > 0
    rows, columns = (torch.arange(at, at + n, device=device) for at, n in zip(start, values.shape[-2:], strict=True))
    # Each row's thresholds are spread evenly, by the golden ratio, from a start of their own.
    step, first = gap // _LEVELS, (uniform(rows, seed + 1) * _LEVELS).to(torch.int32)[:, None]
    along_row = ((columns & 0xFFFFFFFF) * _GOLDEN % 2**32 // (2**32 // _LEVELS) * step).to(torch.int32)
    thresholds = (is_tuned * along_row).add_(torch.where(is_tuned, first * step + step // 2, gap // 2))
    chosen = thresholds.bitwise_and_(gap - 1).add_(bits).bitwise_and_(-gap).view(torch.float32)
    limit = torch.full((1, 1), info.max, dtype=torch.float32, device=device)
    return kernels.encode(chosen.flatten(0, -2), limit, Cast(PER_TENSOR, dtype)).codes.view(values.shape)


def _tuned_rows(values: Tensor, bits: Tensor, gap: int) -> Tensor:
    """Marks the rows that are further from their codes than being held in 16 bits explains."""
    noise = 2**14 if values.dtype == torch.float16 else 2**17  # of a value's rounding and of its block's amax
    is_off = (bits + noise).bitwise_and_(gap - 1) > 2 * noise
    if values.dtype != torch.bfloat16:
        is_off &= values.abs() >= torch.finfo(torch.float16).tiny  # below that, fp16 has fewer bits
    is_tuned = is_off.any(-1, keepdim=True)
    if values.dtype == torch.float32:
        is_tuned |= (values.view(torch.int32) & 0x1FFF).any(-1, keepdim=True)  # bits that no 16-bit float has
    return is_tuned


def uniform(places: Tensor, seed: int) -> Tensor:
    """Returns a hash into [0, 1), the same on every device. Checkpoints hold sums that depend on it."""
    # The first mask keeps Inductor from folding this into an index, which it would compute in 32 bits.
    bits = ((places & 0xFFFFFFFF) + seed * _GOLDEN % 2**32) & 0xFFFFFFFF
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return ((bits ^ (bits >> 16)) >> 8).float() * 2.0**-24


def _by_element(scale: Tensor, block: Block, values: Tensor) -> Tensor:
    across = spread(scales_as(scale, torch.float32), -1, block[1], values.shape[-1])
    return spread(across, -2, block[0], values.shape[-2])
