"""`compare`: how far an FP8 model is from its float original, and how much each layer adds to that."""

import collections
import functools
import glob
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import adapters, kernels
from fp8bridge.batches import copied
from fp8bridge.diagnostics import budget, effects
from fp8bridge.diagnostics import speed as timing
from fp8bridge.diagnostics.layer_errors import Comparison, LayerError, decibels
from fp8bridge.diagnostics.outputs import Sums, energies
from fp8bridge.diagnostics.pair import Pair
from fp8bridge.errors import Error, warn
from fp8bridge.kernels.scaling import Cast
from fp8bridge.layers import experts, kinds
from fp8bridge.parallel import agreement, feeding
from fp8bridge.planning import targets
from fp8bridge.planning.selection import Skip
from fp8bridge.planning.state import plain
from fp8bridge.tensor.recipes import STORAGE, Product

_SAMPLE = 2**15  # about that many of a large matrix's values are counted, in whole rows


def compare(
    model: nn.Module,
    reference: nn.Module,
    batch: Any = None,
    *,
    batches: Iterable[Any] | None = None,
    speed: bool = False,
) -> Comparison:
    """Runs both models in eval mode, and measures the FP8 model's error and each layer's effect on it.

    On a sharded model, every rank of the mesh calls it with its own batches, and all get the same result.

    Args:
        reference: the float model, whole, on any device. It runs a backward too, which leaves no gradients.
        batch: a tensor, a tuple of arguments, or a dict of keyword arguments.
        batches: several of those, in place of `batch`.
        speed: also time each distinct layer against its original, with the first batch's inputs.
    """
    pair = Pair(model, reference, functools.partial(_listed, batch, batches))
    if speed:
        agreement.together(pair.state.mesh, lambda: timing.check(pair))
    total = _measured(pair)
    ran, overall = [name for name in pair.originals if total[name]], total[None]
    speedups = timing.speedups(pair) if speed else {}
    shares = _shares({name: total[name]["effect"] for name in ran})
    layers = [_summary(name, total[name], shares[name], speedups.get(name)) for name in ran]
    losses = [overall[key] / overall["labels"] for key in ("loss", "reference loss") if overall["labels"]]
    perplexity, reference_perplexity = torch.tensor(losses, dtype=torch.float64).exp().tolist() or (None, None)
    by_user = (each for each in targets.find(pair.state.model) if targets.skip_reason(each) == Skip.BY_USER)
    return Comparison(
        sorted(layers, key=lambda layer: (-layer.effect, layer.snr_db)),
        [name for name in pair.originals if name not in shares],
        decibels(overall),
        budget.kl_of(overall) if overall["tokens"] else None,
        perplexity,
        reference_perplexity,
        tuple(dict.fromkeys(glob.escape(plain(each.paths[0])) for each in by_user)),
    ).of(pair)


def _listed(batch: Any, batches: Any) -> list[Any]:
    if (batch is None) == (batches is None):
        raise Error("compare takes one batch, or several as batches=. Pass one of the two.")
    if isinstance(batch, list) and len(batch) > 1:  # as arguments, the second batch would be the attention mask
        raise Error("batch is a list. Pass several batches as batches=, or the arguments of one call as a tuple.")
    feeding.check("batches", batches)
    given = [batch] if batches is None else batches
    if callable(given) or not (found := [copied(each) for each in given]):  # a loader may refill its buffer
        raise Error("batches is empty. Pass at least one batch to every rank.")
    return found


def _measured(pair: Pair) -> dict[str | None, Sums]:
    """For each layer, and under None for the model's output."""
    sums: dict[str | None, Sums] = collections.defaultdict(collections.Counter)
    generator, reasons = torch.Generator().manual_seed(0), set[str]()
    with pair.evaluating():
        for batch in pair.batches:
            step = functools.partial(effects.with_gradients, pair, batch, generator)
            wanted, gradients = agreement.together(pair.state.mesh, step)
            if isinstance(gradients, str):
                reasons.add(gradients)
                gradients = {}
            hooks = {name: functools.partial(_measure, pair, name, sums[name], gradients) for name in pair.originals}
            sums[None].update(wanted.distance(pair.run(batch, hooks)))
            del wanted, gradients, hooks
    for name in (name for name in pair.originals if sums[name]):
        for weight in pair.weights_of(name, pair.offloaded_of(name)):
            for matrix in weight if weight.dim() == 3 else [weight]:
                _count_losses(pair, name, sums[name], "weight", matrix)
    total = pair.summed(sums)
    if reasons := set().union(*agreement.gather_objects(pair.state.mesh, reasons).values()):
        message = "Each layer's effect is only guessed, from its own noise. The reference has no backward"
        agreement.together(pair.state.mesh, lambda: warn(f"{message}: {min(reasons)}."))
        for counts in (counts for name, counts in total.items() if name is not None and counts):
            counts.update({"effect": counts["noise"] / (counts["signal"] or 1) - counts["effect"]})
    return total


def _measure(
    pair: Pair, name: str, sums: Sums, gradients: effects.Gradients, layer: Any, args: Any, kwargs: Any, output: Any
) -> None:
    """The input of stacked experts stands for those of all their products, which lie inside their forward."""
    x, want = pair.in_float(name, args, kwargs)
    out, gradient = pair.whole_output(name, output, want), (gradients.get(name) or [None]).pop(0)
    if not x.numel():
        return
    want = want.to(out.device).float()
    features = 1 if kinds.of(layer) is kinds.CONVOLUTION else -1
    sums.update(energies(out, want))
    sums.update({"effect": effects.of(out - want, gradient, features)})
    _count_losses(pair, name, sums, "input", x.flatten(0, -2) if x.dim() > 1 else x[None])


def _casts(pair: Pair, name: str) -> Product:
    layer, scheme = pair.state.modules[name], pair.state.schemes[name]
    if training := getattr(experts.record(layer), "recipe", None) or getattr(layer, "fp8_recipe", None):
        casts: Product = training.output
        return casts
    stored = STORAGE.get(scheme.recipe, STORAGE["tensorwise"])
    has_float_input = scheme.mode == "inference" and not next(iter(kinds.claimed(layer).values())).takes_recipe
    return Product(None if has_float_input else stored.activation, stored.weight)


def _count_losses(pair: Pair, name: str, sums: Sums, role: str, values: Tensor) -> None:
    """How many of the values saturate, and how many round to zero."""
    casts = _casts(pair, name)
    if (cast := casts.a if role == "input" else casts.b) is None:
        return
    layer = pair.state.modules[name]
    limit = adapters.describe(layer, next(iter(kinds.claimed(layer)))).amaxes.get(role)
    sums.update({f"{role} {key}": count for key, count in _losses(values, cast, limit).items()})


def _losses(values: Tensor, cast: Cast, limit: Tensor | None) -> dict[str, int]:
    if limit is None:
        step = max(values.numel() // _SAMPLE, 1) | 1  # odd, or it might meet only one row of each head
        codes = (
            kernels.quantize(values[::step], cast).codes
            if cast.block[0] == 1
            else kernels.quantize(values, cast).codes[::step]
        )
        values, saturated = values[::step], 0
    else:
        limit = limit.to(values.device, torch.float32).reshape(-1, 1)
        codes = kernels.encode(values, limit, cast._replace(block=(int(len(limit) > 1), 0))).codes
        saturated = int((values.abs() > limit).count_nonzero())
    flushed = int(values.count_nonzero() - (codes.view(torch.uint8) & 0x7F).count_nonzero())
    return {"values": values.numel(), "saturated": saturated, "flushed": flushed}


def _shares(raw: dict[str, float]) -> dict[str, float]:
    """If some layers give NaN or inf, the first of them has it all: the others only pass that on."""
    if broken := [name for name, each in raw.items() if not math.isfinite(each)]:
        return {name: float(name == broken[0]) for name in raw}
    total = sum(raw.values())
    return {name: each / total if total else 0.0 for name, each in raw.items()}


def _summary(name: str, sums: Sums, effect: float, speedup: float | None) -> LayerError:
    in_input, in_weight = (
        [sums[f"{role} {key}"] / max(sums[f"{role} values"], 1) for key in ("saturated", "flushed")]
        for role in ("input", "weight")
    )
    return LayerError(name, decibels(sums), in_input[0], in_input[1], in_weight[0], in_weight[1], effect, speedup)
