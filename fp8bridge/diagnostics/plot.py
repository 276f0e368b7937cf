"""The map of `compare`: each layer's effect, by block and kind of projection."""

import math
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from fp8bridge.errors import Error
from fp8bridge.tables import INDEX

_RANGE = 100  # of the colour scale, below the largest effect


def draw(effects: Mapping[str, float], skipped: Collection[str]) -> Any:
    try:
        from matplotlib.colors import LogNorm
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Error(f"plot() needs matplotlib ({error}). Install fp8bridge[plot].") from error

    places = {name: _place(name) for name in effects}
    kinds = sorted({kind for kind, _ in places.values()}) or [""]
    blocks = 1 + max((block for _, block in places.values()), default=0)
    cells = [[math.nan] * blocks for _ in kinds]
    sums = dict.fromkeys(places.values(), 0.0)
    for name, place in places.items():
        sums[place] += 100 * effects[name]
    largest = max(sums.values(), default=0) or 100
    for (kind, block), percent in sums.items():
        cells[kinds.index(kind)][block] = max(percent, largest / _RANGE)

    figure = Figure(figsize=(10, max(1.4 + 0.3 * len(kinds), 2.6)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(cells, aspect="auto", cmap="viridis_r", norm=LogNorm(largest / _RANGE, largest))
    figure.colorbar(image, label="share of the model's error", extend="min", format="%g%%")
    marked = [places[name] for name in skipped]
    axes.scatter([block for _, block in marked], [kinds.index(kind) for kind, _ in marked], marker="x", color="red")
    shared = len(os.path.commonprefix([kind.split(".")[:-1] for kind in kinds]))  # noqa: RUF071  by whole parts
    axes.set_yticks(range(len(kinds)), [kind.split(".", shared)[-1] for kind in kinds])
    axes.locator_params(axis="x", integer=True)
    verdict = f", and crosses mark the {len(marked)} to skip" if marked else ""
    axes.set(title=f"The effect of {len(effects)} FP8 layers: darker is worse{verdict}", xlabel="block")
    return figure


def _place(name: str) -> tuple[str, int]:
    """The first number in a name is its block. The experts of a block share a cell."""
    number = INDEX.search(name)
    kind = re.sub(r"(?<=experts\.)\d+", "*", INDEX.sub("*", name, count=1))
    return kind, int(number[0]) if number else 0
