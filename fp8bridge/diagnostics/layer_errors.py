"""The result of `compare`, as a table, a dict and a plot."""

import dataclasses
import glob
import math
import os
import re
import statistics
from collections.abc import Collection, Mapping
from typing import Any

from fp8bridge import tables
from fp8bridge.errors import Error

# Two e4m3 operands give about 29 dB. Twice that noise is 3 dB less.
_POOR_DB, _SOUND_DB, _BELOW_MEDIAN_DB = 20, 26, 3
_ROWS = 20
_BEST_DB = 35  # the end of the colour scale: a few nearly exact layers would make all others look alike
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a whole part of a module's name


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
        return draw({each.name: each.snr_db for each in self.layers}, self._outliers())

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


def draw(snr_db: Mapping[str, float], outliers: Collection[str]) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Error(f"plot() needs matplotlib ({error}). Install fp8bridge[plot].") from error

    places = {name: _place(name) for name in snr_db}
    kinds = sorted({kind for kind, _ in places.values()}) or [""]
    blocks = 1 + max((block for _, block in places.values()), default=0)
    cells = [[math.nan] * blocks for _ in kinds]
    for name in sorted(snr_db, key=snr_db.__getitem__, reverse=True):  # of those that share a cell, the worst shows
        kind, block = places[name]
        cells[kinds.index(kind)][block] = min(max(snr_db[name], 0), _BEST_DB)

    figure = Figure(figsize=(10, max(1.4 + 0.3 * len(kinds), 2.6)), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(cells, aspect="auto", cmap="viridis"), label="signal to noise, dB", extend="max")
    marked = [places[name] for name in outliers]
    axes.scatter([block for _, block in marked], [kinds.index(kind) for kind, _ in marked], marker="x", color="red")
    shared = len(os.path.commonprefix([kind.split(".")[:-1] for kind in kinds]))  # noqa: RUF071  by whole parts
    axes.set_yticks(range(len(kinds)), [kind.split(".", shared)[-1] for kind in kinds])
    axes.locator_params(axis="x", integer=True)
    verdict = f"crosses mark the {len(marked)} to skip" if marked else "none stands out"
    axes.set(title=f"The error of {len(snr_db)} FP8 layers: darker is worse, and {verdict}", xlabel="block")
    return figure


def _place(name: str) -> tuple[str, int]:
    """The first number in a name is its block. The experts of a block share a cell."""
    number = _NUMBER.search(name)
    kind = re.sub(r"(?<=experts\.)\d+", "*", _NUMBER.sub("*", name, count=1))
    return kind, int(number[0]) if number else 0
