"""The result of `compare`, as a table, a dict and a plot."""

import dataclasses
import glob
import math
import statistics
from collections.abc import Mapping
from typing import Any

from fp8bridge import tables
from fp8bridge.diagnostics import comparison_plot

# Two e4m3 operands give about 29 dB. Twice that noise is 3 dB less.
_POOR_DB, _SOUND_DB, _BELOW_MEDIAN_DB = 20, 26, 3
_ROWS = 20


@dataclasses.dataclass(frozen=True)
class LayerError:
    name: str
    snr_db: float
    input_saturated: float  # these four are shares of all values
    input_flushed: float
    weight_saturated: float
    weight_flushed: float


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    layers: list[LayerError]  # worst first
    not_run: list[str]
    output_snr_db: float

    @property
    def skip(self) -> list[str]:
        """The layers that stand out, as globs for `prepare`."""
        return [glob.escape(name) for name in self._outliers()]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"skip": self.skip}

    def plot(self) -> Any:
        """A matplotlib figure that maps every layer's error by block and kind of projection, and marks `skip`."""
        return comparison_plot.draw({each.name: each.snr_db for each in self.layers}, self._outliers())

    def _outliers(self) -> list[str]:
        typical = statistics.median([layer.snr_db for layer in self.layers] or [0])
        least = min(max(_POOR_DB, typical - _BELOW_MEDIAN_DB), _SOUND_DB)
        return [each.name for each in self.layers if each.snr_db < least]

    def __repr__(self) -> str:

        rows = [
            (layer.name, f"{layer.snr_db:.1f}", *(f"{share:.2%}" for share in dataclasses.astuple(layer)[2:]))
            for layer in self.layers[:_ROWS]
        ]
        table = tables.Table(("layer", "SNR, dB", "input saturated", "flushed", "weight saturated", "flushed"), rows)
        notes = [f"and {len(self.layers) - _ROWS} better layers"] * (len(self.layers) > _ROWS)
        notes += [f"Layers that this batch did not call: {len(self.not_run)}"] * bool(self.not_run)
        advice = f"skip={self.skip}" if self.skip else "No layer stands out."
        return tables.text(f"The model's output: {self.output_snr_db:.1f} dB", "", table, *notes, "", advice)


def decibels(sums: Mapping[str, float]) -> float:
    signal, noise = sums.get("signal", 0), sums.get("noise", 0)
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if 0 < signal / noise < math.inf else -math.inf
