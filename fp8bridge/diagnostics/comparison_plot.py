"""The map of every layer's error: a column for each block of the model, and a row for each kind of projection."""

import math
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from fp8bridge.errors import Error

_BEST_DB = 35  # the end of the colour scale: a few nearly exact layers would make all others look alike
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a whole part of a module's name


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
