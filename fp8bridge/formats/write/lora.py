"""A PEFT model as a loader knows it: under its base model's names, with each adapter added as its weight is written."""

import functools

from torch import Tensor

from fp8bridge._torch.modules import own_parameters
from fp8bridge.adapters import peft_layers
from fp8bridge.layers import offloading, storing
from fp8bridge.parallel import agreement
from fp8bridge.planning.state import State


def unwrap(state: State) -> None:
    """Has the state describe the layers inside PEFT's wrappers, and note the adapters that are still to be added.

    Other kinds of adapter, and those of an offloaded model, keep their names, by which they are refused.
    """
    children = {path: child for path, each in state.modules.items() if (child := peft_layers.child_in_use(each))}
    if not children or offloading.stores(state.model):
        return
    for path in (path for path, child in children.items() if child == "base_layer"):
        layer, base = state.modules[path], path
        while base in children:  # each stack of experts has a wrapper of its own
            base = f"{base}.{children[base]}"
        parameters = [key for key in own_parameters(state.modules[base]) if f"{base}.{key}" in state.tensors]
        for parameter in peft_layers.added_to(layer, parameters):
            state.adapters.setdefault(f"{base}.{parameter}", []).append(layer)
    state.unwrap(children)


def merged(state: State, name: str) -> Tensor:
    """Returns a whole weight with its adapters, in fp32. It is a collective."""
    layers = state.adapters[name]
    modules = dict.fromkeys(each for layer in layers for each in peft_layers.adapter_modules(layer))
    places = [(each, key) for each in modules for key, value in own_parameters(each).items() if value is not None]
    with storing.in_fp32([*map(state.place, merged_together(state, name)), *places], notes_changes=False):
        for layer in layers:
            agreement.together(state.mesh, functools.partial(peft_layers.merge_unrecorded, layer))
        values: Tensor = getattr(*state.place(name)).detach()
    return values


def merged_together(state: State, name: str) -> list[str]:
    """Returns the tensors that PEFT writes as it merges this one: itself, and the bias if the adapter has one."""
    siblings = (f"{name.rpartition('.')[0]}.{key}" for key in own_parameters(state.owner(name)))
    return [each for each in siblings if state.adapters.get(each) == state.adapters[name]]
