"""The one rule for rounding a weight that stays in FP8.

A weight that was FP8 and has since been tuned still lies close to its old codes, so the nearest code would take the
update back. Such a weight is rounded stochastically, which keeps the update on average. Any other gets the nearest
codes, which have half the squared error. The values alone tell which kind a weight is.
"""

import math

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.kernels import reference
from fp8bridge.kernels.formats import Cast, Scaled, scales_as, spread

_SAMPLE_SIZE, _SAMPLE_ROWS = 2**14, 512
_PANEL_SIZE = 2**18  # elements that are rounded at a time, which bounds the temporaries
_EXPONENT_BITS = 0x7F800000
_FP32_NOISE = 2.0**-20  # relative; what dequantizing and finding the scale again can add up to


def quantize(
    values: Tensor, cast: Cast, dtype: torch.dtype | None = None, amax: Tensor | None = None, old: Scaled | None = None
) -> Scaled:
    """The result depends on the arguments alone, and no random generator is used.

    Args:
        dtype: the model's. The nearest codes are those of the values in that dtype, while an update is kept in full.
        amax: calibrated, in place of each block's own.
        old: the matrix that `values` replace, in the cast's blocks. An update to it keeps the scales that still fit.
    """
    values = values.detach()
    if old is not None and _closeness(values, cast, old.scale):
        scale = _scale_after_update(values, cast, old)
        if _closeness(values, cast, scale):
            return _stochastic(values, cast, scale)[0]
    floats = values.to(dtype or values.dtype)
    nearest = kernels.quantize(floats, cast) if amax is None else kernels.encode(floats, amax, cast)
    if not _closeness(values, cast, nearest.scale):
        return nearest
    rounded, is_tuned = _stochastic(values, cast, _scale_for(values, cast) if amax is None else nearest.scale)
    return rounded if is_tuned else nearest


def _scale_for(values: Tensor, cast: Cast) -> Tensor:
    return reference.scaling(reference.block_amax(values, cast.block), cast, torch.float32)[0]


def closeness(values: Tensor, cast: Cast, dtype: torch.dtype) -> float:
    """Zero exactly if `quantize` would find the values off the grid. Where rows share no scale, it reads only a few."""
    values, step = values.detach(), _row_step(values)
    if cast.block[0] == 1:
        return _of_sample(values[::step], cast, kernels.quantize(values[::step].to(dtype), cast).scale)
    return _closeness(values, cast, kernels.quantize(values.to(dtype), cast).scale)


def _closeness(values: Tensor, cast: Cast, scale: Tensor) -> float:
    if type(values) is not Tensor or values.is_meta or not values.numel():  # a traced tensor has no values either
        return 0.0
    step = _row_step(values)
    return _of_sample(values[::step], cast, _row_scales(scale, cast, range(0, len(values), step)))


def _row_step(values: Tensor) -> int:
    return max(1, min(len(values) // _SAMPLE_ROWS, values.numel() // _SAMPLE_SIZE))


def _of_sample(rows: Tensor, cast: Cast, scale: Tensor) -> float:
    """The mean of cos(2 pi x / gap): 0 for floats, 1 on the grid. The nearest code loses twice that of an update."""
    info, step = torch.finfo(cast.dtype), max(1, rows.numel() // _SAMPLE_SIZE)
    scale = spread(scales_as(scale, torch.float32), 1, cast.block[1], rows.shape[1])
    x = (rows[:, ::step] / scale[:, ::step]).float().abs_()
    # Zeros and each block's largest value are on the grid in any weight.
    counts = (x >= info.tiny) & (x < info.max * (1 - info.eps / 8))
    cosines = torch.frexp(x).mantissa.mul_(4 * math.pi / info.eps).cos_().where(counts, 0)
    total, count = torch.stack([cosines.sum(), counts.sum()]).tolist()
    by_chance = 0.01 * count + 3.6 * math.sqrt(count)  # five standard deviations above a float weight
    return float(total / count) if total > by_chance else 0.0


def _scale_after_update(values: Tensor, cast: Cast, old: Scaled) -> Tensor:
    """A file's scale need not be the one that the cast would choose, and another would move the whole grid."""
    fresh = _scale_for(values, cast)
    before, needed = scales_as(old.scale, torch.float32), scales_as(fresh, torch.float32)
    used = reference.block_amax(old.codes.to(torch.bfloat16), cast.block) / torch.finfo(cast.dtype).max
    has_room = (used > 0) & (used < 1) & (needed <= before) & (needed >= before * used / 2)
    return torch.where(has_room | torch.isclose(needed, before, _FP32_NOISE, 0), old.scale, fresh)


def _stochastic(values: Tensor, cast: Cast, scale: Tensor) -> tuple[Scaled, bool]:
    """Also says whether any row was tuned. The others get their old codes back."""
    info, (height, width) = torch.finfo(cast.dtype), values.shape
    codes, step = values.new_empty(values.shape, dtype=cast.dtype), max(1, _PANEL_SIZE // width)
    panels = [range(start, min(start + step, height)) for start in range(0, height, step)]

    def in_gaps(rows: range) -> tuple[Tensor, Tensor, Tensor]:
        scales = spread(scales_as(_row_scales(scale, cast, rows), torch.float32), 1, cast.block[1], width)
        x = (values[rows.start : rows.stop].float() / scales).clamp_(-info.max, info.max)
        gap = (x.abs().clamp_(min=info.tiny).view(torch.int32) & _EXPONENT_BITS).view(torch.float32) * info.eps
        return x / gap, gap, scales

    # With a fixed seed, a small update that is repeated would meet the same thresholds, and never move a code.
    seed = sum(int(in_gaps(rows)[0].round_().nan_to_num_().sum(dtype=torch.int64)) for rows in panels)
    is_any_tuned = False
    for rows in panels:
        x, gap, scales = in_gaps(rows)
        nearest = x.round()
        is_tuned = _exceeds_float_rounding((x - nearest).abs_() * gap * scales, values[rows.start : rows.stop])
        places = torch.arange(rows.start * width, rows.stop * width, device=x.device).view(x.shape)
        chosen = x.floor() + (uniform(places, seed) < x - x.floor())
        codes[rows.start : rows.stop] = (torch.where(is_tuned, chosen, nearest) * gap).to(cast.dtype)
        is_any_tuned |= bool(is_tuned.any())
    return Scaled(codes, scale, cast.block), is_any_tuned


def _exceeds_float_rounding(distance: Tensor, values: Tensor) -> Tensor:
    """For each row. Untuned values that were held in 16 bits are off the grid by that rounding and their amax's."""
    values = values.float()
    fits = [(values.to(dtype) == values).all(1, keepdim=True) for dtype in (torch.bfloat16, torch.float16)]
    relative = torch.where(fits[0], 1.01 * 2.0**-7, torch.where(fits[1], 1.01 * 2.0**-10, _FP32_NOISE))
    return (distance > values.abs() * relative + fits[1] * 2.0**-24).any(1, keepdim=True)  # the last for subnormals


def _row_scales(scale: Tensor, cast: Cast, rows: range) -> Tensor:
    """A row of scales for each of `rows`, or one for all."""
    if len(scale) == 1:
        return scale
    if cast.block[0] == 1:
        return scale[rows.start : rows.stop : rows.step]
    return scale[torch.arange(rows.start, rows.stop, rows.step, device=scale.device) // cast.block[0]]


def uniform(places: Tensor, seed: int) -> Tensor:
    """A hash into [0, 1), the same on every device. Checkpoints hold sums that depend on it."""
    bits = (places + seed * 0x9E3779B1 % 2**32) & 0xFFFFFFFF
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return ((bits ^ (bits >> 16)) >> 8).float() * 2.0**-24
