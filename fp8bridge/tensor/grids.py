"""What a float matrix's values tell of its history: whether they lie on or near the grid of an earlier rounding."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.kernels.scaling import MX_WIDTH, Cast, block_count, scales_as, spread

_SAMPLE_SIZE, _SAMPLE_ROWS = 2**14, 512
_BINS, _HARMONICS = 256, 4  # bf16's own grid shows from the eighth on
_PANEL_SIZE = 2**18


class Positions(NamedTuple):
    """Says how values are spread between their two neighbouring codes. Those that were never rounded lie evenly."""

    closeness: float  # to the codes: 1 on them, and 0 unless it is beyond chance
    is_uneven: bool  # so the nearest code would hide a small update, or blow it up


def positions(values: Tensor, cast: Cast, dtype: torch.dtype | None = None) -> Positions:
    """Judges a matrix under the scales that it gets in `dtype`. Where rows share no scale, it reads only a few."""
    values, dtype = values.detach(), dtype or values.dtype
    if cast.block[0] != 1:
        return positions_under(values, cast, kernels.quantize(values.to(dtype), cast).scale)
    rows = values[:: row_step(values)]
    return _of_rows(rows, cast, kernels.quantize(rows.to(dtype), cast).scale)


def positions_under(values: Tensor, cast: Cast, scale: Tensor) -> Positions:
    step = row_step(values)
    return _of_rows(values[::step], cast, spread(scale, 0, cast.block[0], len(values))[::step])


def row_step(values: Tensor) -> int:
    """Returns the distance between the rows of a sample."""
    return max(1, min(len(values) // _SAMPLE_ROWS, values.numel() // _SAMPLE_SIZE))


def sample(values: Tensor) -> Tensor:
    """Returns a few hundred values from all over a tensor, on the CPU, by which to notice a change later."""
    count = 256 if values.dim() == 1 else 16
    chosen = values.detach()[tuple(slice(None, None, size // count + 1) for size in values.shape)]
    return chosen.to("cpu", copy=True).float().flatten()


def _of_rows(rows: Tensor, cast: Cast, scale: Tensor) -> Positions:
    (columns, blocks), info = _runs(*rows.shape, cast.block[1], rows.device), torch.finfo(cast.dtype)
    scale = scale.expand(len(rows), -1).gather(1, blocks) if scale.shape[1] > 1 else scale
    x = (rows.gather(1, columns) / scales_as(scale, torch.float32)).abs_()
    bins = (x.view(torch.int32) >> int(math.log2(info.eps * 2**23 / _BINS))).bitwise_and_(_BINS - 1)
    # Zeros and each block's largest value lie on a code in any weight.
    bins = torch.where(x == x.clamp(info.tiny, info.max * (1 - info.eps / 4)), bins, _BINS)
    counts = torch.bincount(bins.flatten(), minlength=_BINS + 1)[:_BINS].cpu()
    count, first, *others = torch.fft.rfft(counts.double())[: _HARMONICS + 1].tolist()
    by_chance = 0.01 * count.real + 3.6 * math.sqrt(count.real)  # five standard deviations
    # Where an update has moved a block's largest value, the new grid lies beside the old, and the phase is not zero.
    is_close = first.real > by_chance or abs(first) > 2 * by_chance
    is_uneven = is_close or any(abs(each) > 2 * by_chance for each in others)
    return Positions(abs(first) / count.real if is_close else 0.0, is_uneven)


@functools.lru_cache(maxsize=32)
def _runs(count: int, size: int, block_width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns a run of columns for each row, and their blocks. A run costs few cache lines, and all cover the width."""
    width = min(size, block_count(_SAMPLE_SIZE, count))
    starts = torch.arange(count, device=device) * max(width, size // count)
    columns = (starts[:, None] + torch.arange(width, device=device)) % size
    return columns, columns // (block_width or size)


def is_untuned(values: Tensor) -> bool:
    """Returns whether the values lie exactly on some coarse grid, of FP8 or of integers, under any scales."""
    panels = values.split(max(8, _PANEL_SIZE // values.shape[1] // 8 * 8))
    return _is_of_integers(values[:: row_step(values)]) or all(map(_has_few_mantissas, panels))


def _is_of_integers(rows: Tensor) -> bool:
    """Integers have zeros, and nothing between zero and their step. Any update fills that hole."""
    sizes = torch.nn.functional.pad(rows.abs(), (0, -rows.shape[1] % MX_WIDTH)).reshape(-1, MX_WIDTH)
    is_tiny = (sizes > 0) & (sizes < sizes.amax(1, keepdim=True) / 300)
    # In a small matrix, the hole could be chance.
    return int(rows.count_nonzero()) in range(2000, rows.numel()) and not is_tiny.any()


def _has_few_mantissas(rows: Tensor) -> bool:
    """e4m3 codes that share a scale have at most eight. It looks at patches of 8 x 8."""
    padded = torch.nn.functional.pad(rows.float(), (0, -rows.shape[1] % 8, 0, -len(rows) % 8))
    patches = torch.frexp(padded.abs()).mantissa.unfold(0, 8, 8).unfold(1, 8, 8).reshape(-1, 64).sort().values
    return bool(((patches.diff(prepend=torch.zeros_like(patches[:, :1])) != 0).sum(1) <= 8).all())
