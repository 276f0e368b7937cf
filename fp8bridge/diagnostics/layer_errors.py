"""The result of `compare`, as a table, a dict, a plot, and lists for `skip=`."""

import dataclasses
import glob
import math
import numbers
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from fp8bridge import tables
from fp8bridge.diagnostics import budget, plot
from fp8bridge.diagnostics.pair import Pair
from fp8bridge.errors import Error

# Two e4m3 operands give about 29 dB. Twice that noise is 3 dB less.
_POOR_DB, _SOUND_DB, _BELOW_MEDIAN_DB = 20, 26, 3
_LOSES = 0.97  # a speedup closer to 1 is within the noise of a timing
_ROWS = 20
_PAIR = "_pair"  # no field, so that no dict and no pickle has the models


@dataclasses.dataclass(frozen=True)
class LayerError:
    name: str
    snr_db: float
    input_saturated: float  # these four are shares of all values
    input_flushed: float
    weight_saturated: float
    weight_flushed: float
    effect: float = 0.0  # its share of the model's KL, or of its output's squared error
    speedup: float | None = None  # the original's time over its own


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    layers: list[LayerError]  # the largest effect first
    not_run: list[str]
    output_snr_db: float
    kl: float | None = None  # for each token, of a language model
    perplexity: float | None = None
    reference_perplexity: float | None = None
    skipped: tuple[str, ...] = ()  # the layers that the model's own `skip=` has matched

    def of(self, pair: Pair) -> "Comparison":
        """Keeps the models and the batches, for `skip_for`."""
        vars(self)[_PAIR] = pair
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != _PAIR}

    @property
    def output_error(self) -> float:
        """Relative, in L2."""
        return float(10 ** (-self.output_snr_db / 20))

    @property
    def perplexity_change(self) -> float | None:
        """Relative: 0.01 is one percent worse."""
        if self.perplexity is None or self.reference_perplexity is None:
            return None
        return self.perplexity / self.reference_perplexity - 1

    @property
    def skip(self) -> list[str]:
        """The layers whose own noise stands out, as globs for `prepare`."""
        typical = statistics.median([layer.snr_db for layer in self.layers] or [0])
        least = min(max(_POOR_DB, typical - _BELOW_MEDIAN_DB), _SOUND_DB)
        return [glob.escape(each.name) for each in self.layers if each.snr_db < least]

    @property
    def slow(self) -> list[str]:
        """The layers that are slower than their originals, and those skipped already, as a list for `skip=`."""
        if not self._timed():
            raise Error("No layer has been timed. Pass compare speed=True.")
        return self._for_skip(name for name, speedup in self._timed().items() if speedup < _LOSES)

    def skip_for(self, max_kl: float | None = None, *, max_error: float | None = None) -> list[str]:
        """A list for `skip=`, with few weights, that has been measured to meet the budget on the same batches.

        It includes the layers that are skipped already. On a sharded model, every rank must call it.

        Args:
            max_kl: the budget for a language model's `kl`.
            max_error: the budget for any model's `output_error`.
        """
        limit = max_error if max_kl is None else max_kl
        if (max_kl is None) == (max_error is None) or not isinstance(limit, numbers.Real) or not limit >= 0:
            raise Error("skip_for takes one budget, of zero or more. Pass max_kl= or max_error=.")
        if (present := self.output_error if max_kl is None else self.kl) is None:
            raise Error("The model's output is no language model's logits, and so has no KL. Pass max_error=.")
        if self.output_snr_db == math.inf and any(each.snr_db < math.inf for each in self.layers):
            raise Error(
                "The model's output has no tensor to compare, or its first does not depend on the FP8 layers. "
                "Wrap both models in a module that returns the tensor that counts."
            )
        if not self.layers:
            raise Error("No batch has called an FP8 layer, so there is none to choose. Pass batches that do.")
        if _PAIR not in vars(self):
            raise Error("A copy of a comparison has no models to measure with. Call compare again.")
        effects = {layer.name: layer.effect for layer in self.layers}
        return self._for_skip(budget.layers_for(vars(self)[_PAIR], effects, present, float(limit), max_kl is not None))

    def _for_skip(self, names: Iterable[str]) -> list[str]:
        return [*self.skipped, *map(glob.escape, names)]

    def _timed(self) -> dict[str, float]:
        return {each.name: each.speedup for each in self.layers if each.speedup is not None}

    def to_dict(self) -> dict[str, Any]:
        derived = {"output_error": self.output_error, "perplexity_change": self.perplexity_change, "skip": self.skip}
        return dataclasses.asdict(self) | derived | {"slow": self.slow if self._timed() else None}

    def plot(self, skip: Iterable[str] | None = None) -> Any:
        """A matplotlib figure that maps each layer's effect by block and kind. It marks `skip`, or else `self.skip`."""
        marked = set(self.skip if skip is None else skip)
        effects = {each.name: each.effect for each in self.layers}
        return plot.draw(effects, [name for name in effects if glob.escape(name) in marked])

    def __repr__(self) -> str:
        parts: list[str | tables.Table] = [
            f"The model's output: {self.output_snr_db:.1f} dB, or {self.output_error:.1%} off"
        ]
        if self.kl is not None:
            parts.append(f"KL from the reference: {self.kl:.3g} for each token")
        if (change := self.perplexity_change) is not None:
            parts.append(f"Perplexity: {self.perplexity:.2f} against {self.reference_perplexity:.2f} ({change:+.1%})")
        parts += ["", self._table()]
        if len(self.layers) > _ROWS:
            parts.append(f"and {len(self.layers) - _ROWS} layers with less effect")
        if self.not_run:
            parts.append(f"Layers that no batch has called: {len(self.not_run)}")
        noisy = f"Far noisier than the rest: skip={self.skip}" if self.skip else "No layer stands out by its own noise."
        parts += ["", noisy, f"To meet a budget, call skip_for({'max_error' if self.kl is None else 'max_kl'}=...)."]
        if timed := self._timed():
            losing = sum(speedup < _LOSES for speedup in timed.values())
            speeds = f"{min(timed.values()):.2f}x to {max(timed.values()):.2f}x as fast as float"
            parts.append(f"The layers are {speeds}. {losing} of {len(timed)} lose, and `slow` lists those.")
        return tables.text(*parts)

    def _table(self) -> tables.Table:
        headers = ["layer", "effect", "SNR, dB", "input saturated", "flushed", "weight saturated", "flushed"]
        rows = []
        for layer in self.layers[:_ROWS]:
            shares = (layer.input_saturated, layer.input_flushed, layer.weight_saturated, layer.weight_flushed)
            rows.append([layer.name, f"{layer.effect:.1%}", f"{layer.snr_db:.1f}", *(f"{each:.2%}" for each in shares)])
            if layer.speedup is not None:
                rows[-1].append(f"{layer.speedup:.2f}x")
        return tables.Table([*headers, "speed"] if self._timed() else headers, rows)


def decibels(sums: Mapping[str, float]) -> float:
    signal, noise = sums.get("signal", 0), sums.get("noise", 0)
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if 0 < signal / noise < math.inf else -math.inf
