"""An optimizer's state by the names of its parameters, which do not change with the mesh."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge.checkpoint import trees
from fp8bridge.errors import Error
from fp8bridge.formats.state import State, listed
from fp8bridge.parallel import dtensors

_IMPLEMENTATION = ("params", "param_names", "foreach", "fused", "capturable")  # these stay the loading optimizer's own


def describe(optimizer: Any, state: State, tensors: dict[str, Tensor]) -> dict[str, Any]:
    optimizer, names = _checked(optimizer, state), state.parameter_names()
    moments: dict[str, Any] = {}
    for parameter, values in optimizer.state.items():
        for key, value in values.items():
            name = f"optimizer/{names[parameter]}/{key}"
            if dtensors.is_sharded(value):
                tensors[name] = value
            encoded = {"tensor": name} if name in tensors else trees.encode(value, name, tensors)
            moments.setdefault(names[parameter], {})[key] = encoded
    groups = [
        {
            "parameters": [names[each] for each in group["params"]],
            "options": trees.encode(
                {k: v for k, v in group.items() if k not in _IMPLEMENTATION}, f"optimizer/{index}", tensors
            ),
        }
        for index, group in enumerate(optimizer.param_groups)
    ]
    return {"class": type(optimizer).__name__, "groups": groups, "state": moments}


def check(optimizer: Any, state: State, saved: dict[str, Any] | None) -> None:
    optimizer, names = _checked(optimizer, state), state.parameter_names()
    if saved is None:
        raise Error("The checkpoint has no optimizer. Leave optimizer= unset.")
    if saved["class"] != type(optimizer).__name__ or len(saved["groups"]) != len(optimizer.param_groups):
        raise Error(
            f"The checkpoint is of a {saved['class']} with {len(saved['groups'])} parameter groups, not of a "
            f"{type(optimizer).__name__} with {len(optimizer.param_groups)}. Build the same optimizer, or pass none."
        )
    for theirs, ours in zip(saved["groups"], optimizer.param_groups, strict=True):
        if differing := set(theirs["parameters"]) ^ {names[each] for each in ours["params"]}:
            raise Error(f"The optimizer's groups differ from the checkpoint's in {listed(differing)}. Build the same.")


def restore(optimizer: Any, state: State, saved: dict[str, Any], read: Callable[..., Tensor]) -> None:
    """`read(name, parameter)` gives a tensor that is sharded as the parameter is."""
    optimizer, names = _checked(optimizer, state), state.parameter_names()
    optimizer.state.clear()  # or the old and the new would be in memory together
    fresh = optimizer.state_dict()
    for theirs, ours, numbered in zip(saved["groups"], optimizer.param_groups, fresh["param_groups"], strict=True):
        for key, option in trees.decode(theirs["options"], read).items():
            is_placed = isinstance(option, Tensor) and isinstance(ours.get(key), Tensor)  # as a capturable lr is
            numbered[key] = option.to(ours[key].device) if is_placed else option
        for number, parameter in zip(numbered["params"], ours["params"], strict=True):
            for key, value in saved["state"].get(names[parameter], {}).items():
                decoded = trees.decode(value, lambda name, like=parameter: read(name, like))
                fresh["state"].setdefault(number, {})[key] = decoded
    optimizer.load_state_dict(fresh)


def _checked(optimizer: Any, state: State) -> Any:
    optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise Error(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}. Put other state in extra=.")
    if hasattr(optimizer, "consolidate_state_dict"):
        raise Error(
            "ZeroRedundancyOptimizer keeps its state elsewhere. Consolidate it, and put its state_dict() in extra=."
        )
    names = state.parameter_names()
    if any(each not in names for group in optimizer.param_groups for each in group["params"]):
        raise Error("The optimizer holds a parameter that the model does not. Build it after prepare, on this model.")
    return optimizer
