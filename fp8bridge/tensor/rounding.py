"""The one rule for rounding a weight that stays in FP8.

A weight that was FP8 and has since been tuned still lies close to its old codes, so the nearest code would take the
update back. Such a weight is rounded stochastically, which keeps the update on average. Any other gets the nearest
codes, which have half the squared error. The values alone tell which kind a weight is.
"""

import functools
import math

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.kernels import reference
from fp8bridge.kernels.scaling import E8M0, ROUND_UP, Cast, Scaled, block_count, scales_as, spread
from fp8bridge.tensor import blocks

_SAMPLE_SIZE, _SAMPLE_ROWS = 2**14, 512
_PANEL_SIZE = 2**18  # elements that are rounded at a time, which bounds the temporaries
_FIELD, _RESOLUTION = 23, 100  # that many bits hold the sum of twice a sample's terms, in hundredths
_16_BITS = (torch.bfloat16, torch.float16)
_EXPONENT_BITS = 0x7F800000
_FP32_NOISE = 2.0**-20  # relative; what dequantizing and finding the scale again can add up to


def quantize(
    values: Tensor,
    cast: Cast,
    dtype: torch.dtype | None = None,
    amax: Tensor | None = None,
    old: Scaled | None = None,
    exact: Tensor | None = None,
) -> Scaled:
    """The result depends on the arguments alone, and no random generator is used.

    Args:
        dtype: the model's. The nearest codes are those of the values in that dtype, while an update is kept in full.
        amax: calibrated, in place of each block's own.
        old: the matrix that `values` replace, in the cast's blocks. An update to it keeps the scales that still fit.
        exact: marks the elements that are known to hold no small update, and so get the nearest code.
    """
    values = values.detach()
    floats = values.to(dtype or values.dtype)
    nearest = kernels.quantize(floats, cast) if amax is None else kernels.encode(floats, amax, cast)
    if type(values) is not Tensor or values.is_meta or not values.numel():  # a traced tensor has no values either
        return nearest
    sampled, scale = values if exact is None else values.masked_fill(exact, 0), None
    if _closeness(sampled, cast, nearest.scale):
        scale = _scale_for(values, cast) if amax is None else nearest.scale
        is_off_the_grid = any(_Panel(values, cast, scale, rows).tuned_rows().any() for rows in _panels(values))
        if not is_off_the_grid or (old is None and _is_on_another_grid(values)):
            return nearest
    # MX scales are powers of two, which leave the grid where it is.
    if old is not None and cast.rule != ROUND_UP and _is_update(values, old) and _closeness(sampled, cast, old.scale):
        scale = _scale_after_update(values, cast, old)
    return nearest if scale is None else _stochastic(values, cast, scale, exact)


def _is_on_another_grid(values: Tensor) -> bool:
    """Untuned e4m3 values under one scale, of any size, have at most 8 mantissas. It looks at patches of 8 x 8."""
    step = max(8, _PANEL_SIZE // values.shape[1] // 8 * 8)
    for rows in values.split(step):
        padded = torch.nn.functional.pad(rows.float(), (0, -rows.shape[1] % 8, 0, -len(rows) % 8))
        patches = torch.frexp(padded.abs()).mantissa.unfold(0, 8, 8).unfold(1, 8, 8).reshape(-1, 64).sort().values
        if ((patches.diff(prepend=torch.zeros_like(patches[:, :1])) != 0).sum(1) > 8).any():
            return False
    return True


def _is_update(values: Tensor, old: Scaled) -> bool:
    """Whether the values are mostly the old ones, judging by the first rows."""
    before = kernels.dequantize(blocks.cut(old, 0, 0, min(len(values), _SAMPLE_ROWS)), torch.float32)
    return bool((values[: len(before)] - before).norm() < before.norm() / 2)


def _scale_for(values: Tensor, cast: Cast) -> Tensor:
    return reference.scaling(reference.block_amax(values, cast.block), cast, torch.float32)[0]


def closeness(values: Tensor, cast: Cast, dtype: torch.dtype) -> float:
    """Zero exactly if `quantize` would find the values off the grid. Where rows share no scale, it reads only a few."""
    values, step = values.detach(), _row_step(values)
    if cast.block[0] == 1:
        return _of_sample(values[::step], cast, kernels.quantize(values[::step].to(dtype), cast).scale)
    return _closeness(values, cast, kernels.quantize(values.to(dtype), cast).scale)


def _closeness(values: Tensor, cast: Cast, scale: Tensor) -> float:
    step = _row_step(values)
    return _of_sample(values[::step], cast, _row_scales(scale, cast, range(0, len(values), step)))


def _row_step(values: Tensor) -> int:
    return max(1, min(len(values) // _SAMPLE_ROWS, values.numel() // _SAMPLE_SIZE))


def _of_sample(rows: Tensor, cast: Cast, scale: Tensor) -> float:
    """The mean of cos(2 pi x / gap): 0 for floats, 1 on the grid. The nearest code loses twice that of an update."""
    width = min(rows.shape[1], block_count(_SAMPLE_SIZE, len(rows)))  # a run of columns costs few cache lines
    if scale.shape[1] > 1:
        scale = scale[:, :1] if width <= cast.block[1] else spread(scale[:, :width], 1, cast.block[1], width)
    x = rows[:, :width].to(torch.float32, copy=True)
    x = x.div_(scale.float().sub_(127).exp2_() if scale.dtype == E8M0 else scale)
    leading_bits = x.abs_().view(torch.int32).bitwise_right_shift_(15).flatten()
    sums = int(_terms(cast.dtype, x.device).index_select(0, leading_bits).sum())
    count, raised_sines, raised_cosines = sums >> 2 * _FIELD, sums >> _FIELD & 2**_FIELD - 1, sums & 2**_FIELD - 1
    sines, cosines = raised_sines / _RESOLUTION - count, raised_cosines / _RESOLUTION - count
    by_chance = 0.01 * count + 3.6 * math.sqrt(count)  # five standard deviations
    # Where an update has moved a block's largest value, the new grid lies beside the old, and the sines show that.
    length = math.hypot(cosines, sines)
    return length / count if cosines > by_chance or length > 2 * by_chance else 0.0


@functools.cache
def _terms(dtype: torch.dtype, device: torch.device) -> Tensor:
    """For each exponent and 8 bits of mantissa, three fields that one sum adds up: 1, sin + 1 and cos + 1."""
    info = torch.finfo(dtype)
    x = (torch.arange(2**16, dtype=torch.int32, device="cpu") << 15 | 1 << 14).view(torch.float32)
    angles = torch.frexp(x).mantissa * 4 * math.pi / info.eps
    sines, cosines = (((each + 1) * _RESOLUTION).round().long() for each in (angles.sin(), angles.cos()))
    # Zeros and each block's largest value are on the grid in any weight.
    counts = (x > info.tiny) & (x < info.max * (1 - info.eps / 4))
    return torch.where(counts, 1 << 2 * _FIELD | sines << _FIELD | cosines, 0).to(device)


def _scale_after_update(values: Tensor, cast: Cast, old: Scaled) -> Tensor:
    """A file's scale may leave room above the largest value. It stays, since another would move the whole grid."""
    before, needed = old.scale, _scale_for(values, cast)
    used = reference.block_amax(old.codes.to(torch.bfloat16), cast.block) / torch.finfo(cast.dtype).max
    has_room = (used > 0) & (used < 1) & (needed <= before) & (needed >= before * used / 2)
    return torch.where(has_room | torch.isclose(needed, before, _FP32_NOISE, 0), before, needed)


class _Panel:
    """Some rows of a matrix, in units of the gap between each value's two neighbouring codes."""

    def __init__(self, values: Tensor, cast: Cast, scale: Tensor, rows: range) -> None:
        info, self.values = torch.finfo(cast.dtype), values[rows.start : rows.stop].float()
        own = scales_as(_row_scales(scale, cast, rows), torch.float32)
        self.scale = spread(own, 1, cast.block[1], values.shape[1])
        scaled = (self.values / self.scale).clamp_(-info.max, info.max)
        powers_of_two = scaled.abs().clamp_(min=info.tiny).view(torch.int32) & _EXPONENT_BITS
        self.gap = powers_of_two.view(torch.float32) * info.eps
        self.x = scaled / self.gap

    def tuned_rows(self) -> Tensor:
        """Untuned values that were held in 16 bits are off the grid by that rounding, and by their amax's."""
        in_bf16, in_fp16 = ((self.values.to(each) == self.values).all(1, keepdim=True) for each in _16_BITS)
        relative = torch.where(in_bf16, 1.01 * 2.0**-7, torch.where(in_fp16, 1.01 * 2.0**-10, _FP32_NOISE))
        allowed = self.values.abs() * relative + in_fp16 * 2.0**-24  # the last for subnormals
        return ((self.x - self.x.round()).abs_() * self.gap * self.scale > allowed).any(1, keepdim=True)


def _panels(values: Tensor) -> list[range]:
    step = max(1, _PANEL_SIZE // values.shape[1])
    return [range(len(values))[start : start + step] for start in range(0, len(values), step)]


def _stochastic(values: Tensor, cast: Cast, scale: Tensor, exact: Tensor | None) -> Scaled:
    """The rows that were not tuned get their old codes back."""
    codes, width = values.new_empty(values.shape, dtype=cast.dtype), values.shape[1]
    # With a fixed seed, a small update that is repeated would meet the same thresholds, and never move a code.
    nearest = (_Panel(values, cast, scale, rows).x.round_().nan_to_num_() for rows in _panels(values))
    seed = sum(int(each.sum(dtype=torch.int64)) for each in nearest)
    for rows in _panels(values):
        panel = _Panel(values, cast, scale, rows)
        x, is_tuned = panel.x, panel.tuned_rows()
        if exact is not None:
            is_tuned = is_tuned & ~exact[rows.start : rows.stop]
        places = torch.arange(rows.start * width, rows.stop * width, device=x.device).view(x.shape)
        chosen = x.floor() + (uniform(places, seed) < x - x.floor())
        codes[rows.start : rows.stop] = (torch.where(is_tuned, chosen, x.round()) * panel.gap).to(cast.dtype)
    return Scaled(codes, scale, cast.block)


def _row_scales(scale: Tensor, cast: Cast, rows: range) -> Tensor:
    """A row of scales for each of `rows`, or one for all."""
    if len(scale) == 1:
        return scale
    return spread(scale, 0, cast.block[0], rows.stop)[rows.start : rows.stop : rows.step]


def uniform(places: Tensor, seed: int) -> Tensor:
    """A hash into [0, 1), the same on every device. Checkpoints hold sums that depend on it."""
    bits = (places + seed * 0x9E3779B1 % 2**32) & 0xFFFFFFFF
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return ((bits ^ (bits >> 16)) >> 8).float() * 2.0**-24
