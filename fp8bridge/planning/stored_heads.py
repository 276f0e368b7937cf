"""Files from when task heads, and layers that a model keeps in fp32, were stored. Loading one stores them again."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from fp8bridge import adapters
from fp8bridge._torch.modules import has_same_shapes
from fp8bridge.errors import warn
from fp8bridge.layers import storing
from fp8bridge.parallel import dtensors
from fp8bridge.planning import marks, targets
from fp8bridge.planning.reasons import FLOAT_WHEN_STORED
from fp8bridge.tensor.wrappers import is_fp8

_IS_WATCHED = "_fp8bridge_watches_heads"


def is_float_by_default(module: nn.Module) -> bool:
    return any(marks.was_skipped_for(module, reason) for reason in FLOAT_WHEN_STORED)


def announce(names: Collection[str]) -> None:
    """Before anything changes, because a warning may have been made an error."""
    if names:
        warn(f"{min(names)} was saved in FP8, so it is stored again, and frozen. include= does that from the start.")


@torch.inference_mode(False)
@torch.no_grad()
def restore(model: nn.Module, modules: Collection[nn.Module]) -> None:
    """With the recipe of the model's other layers. On a sharded model, it is a collective."""
    found, weights = targets.find(model), storing.Weights(model)
    other, scheme = next((each, scheme) for each in found if each.takes_recipe and (scheme := marks.scheme_of(each)))
    for target in (each for each in found if each.module in modules and each.is_linear):
        weights.replace(
            target.module, target.parameter, adapters.stored(target.module, target.parameter, target.weight, scheme)
        )
        marks.leave(target, scheme, marks.need_of(other))


def watch_state_dicts(model: nn.Module) -> None:
    if not vars(model).get(_IS_WATCHED) and any(map(is_float_by_default, model.modules())):
        vars(model)[_IS_WATCHED] = True
        model.register_load_state_dict_pre_hook(_before_load)


def _before_load(model: nn.Module, state: Mapping[str, Any], prefix: str, *unused: object) -> None:
    found = {
        name: module
        for name, module in model.named_modules(prefix=prefix.rstrip("."))
        if is_float_by_default(module) and is_fp8(dtensors.local_part(state.get(f"{name}.weight")))
    }
    if found and has_same_shapes(model, state, prefix):
        announce(found)
        restore(model, list(found.values()))
