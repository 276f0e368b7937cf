"""Choosing few layers to leave in float so that the model's error stays within a budget, and measuring that it does."""

import collections
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fp8bridge.diagnostics.outputs import Sums
from fp8bridge.diagnostics.pair import Pair, first_of, with_first
from fp8bridge.engines import fused_with
from fp8bridge.errors import Error
from fp8bridge.parallel import agreement, dtensors

_SINGLE_EXPERT = re.compile(r"(?<=experts)\.(expert_)?\d+\..*")
_MARGIN = 0.98  # of the budget, for each try that has missed it
_SECOND_CHOICES = 3  # groups that are each tried as the only one in FP8, before a budget is refused


def kl_of(sums: Sums) -> float:
    return max(sums["kl"] / sums["tokens"], 0.0)


def error_of(sums: Sums) -> float:
    """Relative, in L2."""
    return math.sqrt(sums["noise"] / sums["signal"]) if sums["signal"] else math.inf if sums["noise"] else 0.0


def layers_for(pair: Pair, effects: Mapping[str, float], present: float, budget: float, is_kl: bool) -> list[str]:
    """`present` is the KL or the error with no more layers in float. On a sharded model every rank calls it."""
    groups, power = _groups(pair, effects), 1 if is_kl else 2  # the effects add up in that power
    shares = [sum(effects[name] for name in group) for group in groups]

    def measured(names: list[str]) -> float:
        return (kl_of if is_kl else error_of)(_measured(pair, names))

    count, tries = 0, 0
    while not present <= budget and count < len(groups) - 1:
        allowed = sum(shares[count:]) * (budget / present) ** power * _MARGIN ** (2**tries)
        count = next((each for each in range(count + 1, len(groups)) if sum(shares[each:]) <= allowed), len(groups) - 1)
        present, tries = measured([layer for group in groups[:count] for layer in group]), tries + 1
    if present <= budget:
        return [layer for group in groups[:count] for layer in group]
    # No effect shows that the mildest group makes a router choose other experts, which the next one may not.
    alone = {groups[-1][0]: present}
    for _, kept in sorted(zip(shares[:-1], groups, strict=False))[:_SECOND_CHOICES]:
        others = [layer for group in groups if group is not kept for layer in group]
        alone[kept[0]] = measured(others)
        if alone[kept[0]] <= budget:
            return others
    best = min(alone, key=lambda name: alone[name])
    raise Error(
        f"No choice of layers that was tried brings the {'KL' if is_kl else 'error'} to {budget:.3g}: the least is "
        f"{alone[best]:.3g}, with only {best} in FP8. Raise the budget, or use a finer recipe, such as 'weight_only'."
    )


def _groups(pair: Pair, effects: Mapping[str, float]) -> list[list[str]]:
    """Those that engines fuse or that share a weight, by falling effect for each weight. The last is the mildest."""
    found = collections.defaultdict(list)
    for name in effects:
        first = pair.state.ties.get(f"{name}.weight", name).removesuffix(".weight").removesuffix(".base_layer")
        found[fused_with(_SINGLE_EXPERT.sub("", first))].append(name)

    def effect(group: list[str]) -> float:
        return sum(effects[name] for name in group)

    def size(group: list[str]) -> int:
        return sum(each.numel() for name in group for each in pair.weights_of(name))

    mildest = min(found.values(), key=effect)
    others = (group for group in found.values() if group is not mildest)
    return [*sorted(others, key=lambda group: -effect(group) / size(group)), mildest]


def _measured(pair: Pair, names: list[str]) -> Sums:
    """With those layers' outputs replaced by their originals'. The model stays as it is."""
    hooks: dict[str, Callable[..., Any]] = {name: functools.partial(_as_float, pair, name) for name in names}
    sums = collections.Counter[str]()
    with pair.evaluating():
        for batch in pair.batches:
            wanted = agreement.together(pair.state.mesh, functools.partial(pair.wanted, batch))
            sums.update(wanted.distance(pair.run(batch, hooks)))
    return pair.summed({None: sums})[None]


def _as_float(pair: Pair, name: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    out, want, split = first_of(output), pair.in_float(name, args, kwargs)[1], pair.splits[name]
    want = want.to(out.device, out.dtype)
    if dtensors.is_sharded(out):
        want = dtensors.placed_like(want, out)
    elif split is not None and out.shape != want.shape:
        want = want.narrow(-1, split.start, out.shape[-1])
    return with_first(output, want)
