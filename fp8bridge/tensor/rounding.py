"""The one rule for rounding a weight that stays in FP8.

A weight that has trained in FP8 gets the codes of its forward. One that was FP8 and has since been tuned in float still
lies close to its old codes, so the nearest code would take the update back: it is dithered. Any other gets the nearest
codes, which have half the squared error. Where the caller knows no history, the values tell.
"""

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.kernels import reference
from fp8bridge.kernels.scaling import ROUND_UP, Cast, Scaled, scales_as, spread
from fp8bridge.tensor import blocks, dither, grids
from fp8bridge.tensor.dither import ForwardCast

_PANEL_SIZE = 2**18  # elements that are rounded at a time, which bounds the temporaries
_FP32_NOISE = 2.0**-20  # relative; what dequantizing and finding the scale again can add up to


def quantize(
    values: Tensor,
    cast: Cast,
    dtype: torch.dtype | None = None,
    old: Scaled | None = None,
    exact: Tensor | None = None,
    trained: ForwardCast | None = None,
) -> Scaled:
    """Returns codes that depend on the arguments alone. No random generator is used.

    Args:
        dtype: the model's. The nearest codes are those of the values in that dtype, while an update is kept in full.
        old: the matrix that `values` replace, in the cast's blocks. An update to it keeps the scales that still fit.
        exact: marks the elements that are known to hold no small update, and so get the nearest code.
        trained: how the weight's forward has rounded it, if it has trained in FP8.
    """
    values = values.detach()
    if trained is not None and trained.fits(cast):
        return trained.quantize(values)
    nearest = kernels.quantize(values.to(dtype or values.dtype), cast)
    if type(values) is not Tensor or values.is_meta or not values.numel():  # a traced tensor has no values either
        return nearest
    sampled = values if exact is None else values.masked_fill(exact, 0)
    if old is not None and _is_update(values, old):
        # With the same thresholds at every write, the same few codes would take all updates, and drift far off.
        seed = int(nearest.codes.view(torch.uint8).sum(dtype=torch.int64))
        # MX scales are powers of two, which leave the grid where it is.
        if cast.rule != ROUND_UP and grids.positions_under(sampled, cast, old.scale).closeness:
            return _dithered(values, cast, _scale_after_update(values, cast, old), exact, seed)
    else:
        seed, old = 0, None
    if not grids.positions_under(sampled, cast, nearest.scale).is_uneven:
        return nearest
    dithered = _dithered(values, cast, _scale_for(values, cast), exact, seed)
    is_alike = dithered.codes.view(torch.uint8).equal(nearest.codes.view(torch.uint8))
    return nearest if is_alike or (old is None and grids.is_untuned(values)) else dithered


def _is_update(values: Tensor, old: Scaled) -> bool:
    """Returns whether the values are mostly the old ones, judging by rows from all over the matrix."""
    rows = torch.arange(0, len(values), grids.row_step(values), device=values.device)
    before = kernels.dequantize(blocks.pick(old, 0, rows), torch.float32)
    return bool((values[rows] - before).norm() < before.norm() / 2)


def _scale_for(values: Tensor, cast: Cast) -> Tensor:
    return reference.scaling(reference.block_amax(values, cast.block), cast, torch.float32)[0]


def _scale_after_update(values: Tensor, cast: Cast, old: Scaled) -> Tensor:
    """A file's scale may leave room above the largest value. It stays, since another would move the whole grid."""
    before, needed = old.scale, _scale_for(values, cast)
    used = reference.block_amax(old.codes.to(torch.bfloat16), cast.block) / torch.finfo(cast.dtype).max
    has_room = (used > 0) & (used < 1) & (needed <= before) & (needed >= before * used / 2)
    return torch.where(has_room | torch.isclose(needed, before, _FP32_NOISE, 0), before, needed)


def _dithered(values: Tensor, cast: Cast, scale: Tensor, exact: Tensor | None, seed: int) -> Scaled:
    codes, (height, width) = values.new_empty(values.shape, dtype=cast.dtype), values.shape
    by_row = spread(scales_as(scale, torch.float32), 0, cast.block[0], height).expand(height, -1)
    step, limit = max(1, _PANEL_SIZE // width), torch.finfo(cast.dtype).max
    for start in range(0, height, step):
        rows = slice(start, start + step)
        own = spread(by_row[rows], 1, cast.block[1], width)
        codes[rows] = dither.codes(values[rows], own, cast.dtype, (start, 0), seed)
        if exact is not None:
            nearest = (values[rows] / own).clamp_(-limit, limit).to(cast.dtype).view(torch.uint8)
            codes[rows] = torch.where(exact[rows], nearest, codes[rows].view(torch.uint8)).view(cast.dtype)
    return Scaled(codes, scale, cast.block)
