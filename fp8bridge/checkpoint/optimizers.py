"""Optimizers' state by the names of their parameters, which do not change with the mesh.

An optimizer may hold others, as Accelerate's proxy, Lookahead and SAM do.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fp8bridge._torch.pytree import tree_tensors
from fp8bridge.checkpoint import trees
from fp8bridge.errors import Error, listed, warn
from fp8bridge.planning.state import State

Read = Callable[..., Tensor]
"""`read(name, optimizers)` gives a tensor of the optimizers' state, laid out for the present mesh."""

ONLY = "0"  # the key of an optimizer that is given by itself, and of the first in a list
_IMPLEMENTATION = ("params", "param_names", "foreach", "fused", "capturable")  # these stay the loading optimizer's own


def by_key(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return {str(key): each for key, each in given.items()}
    several = given if isinstance(given, (list, tuple)) else [] if given is None else [given]
    return {str(index): each for index, each in enumerate(several)}


def describe(given: Any, encoder: trees.Encoder) -> dict[str, Any]:
    return {
        key: _describe(behind_proxies(each), "optimizer" if key == ONLY else f"optimizer[{key}]", encoder)
        for key, each in by_key(given).items()
    }


def _describe(optimizer: Any, prefix: str, encoder: trees.Encoder) -> dict[str, Any]:
    groups, whole = _groups(optimizer, encoder.names), optimizer.state_dict()
    encoder.numbered = [each for group in param_groups(optimizer) for each in group["params"]]
    found: dict[str, Any] = {"class": type(optimizer).__name__, "groups": [{"parameters": each} for each in groups]}
    if names := _names_by_number(whole, groups):
        for index, (saved, group) in enumerate(zip(found["groups"], whole["param_groups"], strict=True)):
            options = {key: value for key, value in group.items() if key not in _IMPLEMENTATION}
            saved["options"] = encoder.encode(options, f"{prefix}/{index}")
        found["state"] = {
            name: {key: encoder.encode(each, f"{prefix}/{name}/{key}", name) for key, each in values.items()}
            for number, name in names.items()
            if (values := whole["state"].get(number))
        }
    else:
        found["state_dict"] = encoder.encode(whole, prefix)
    encoder.numbered = None
    for attribute, inner in wrapped(optimizer).items():
        held = _tensor_ids(list(inner.state.values()))
        if not held or not held <= _tensor_ids(whole):  # else the wrapper saves and loads it
            found.setdefault("wrapped", {})[attribute] = _describe(inner, f"{prefix}.{attribute}", encoder)
    return found


def check(given: Any, state: State, saved: dict[str, Any]) -> None:
    optimizers, names = by_key(given), state.parameter_names()
    if optimizers and not saved:
        raise Error("The checkpoint has no optimizer. Leave optimizer= unset.")
    if optimizers and optimizers.keys() != saved.keys():
        had = ", ".join(f"{key}: {each['class']}" for key, each in saved.items())
        raise Error(f"The checkpoint has the optimizers {had}, not {listed(optimizers)}. Pass the same list or dict.")
    for key, each in optimizers.items():
        for optimizer, theirs in pairs(each, saved[key]):
            _check(optimizer, theirs, names)
        if saved_part(each, saved[key]) is not behind_proxies(each):
            warn(
                f"The checkpoint has the state of a {saved[key]['class']}, and none of the wrapper around it. "
                "Pass the inner optimizer."
            )


def _check(optimizer: Any, saved: dict[str, Any], names: dict[Any, str]) -> None:
    groups = _groups(optimizer, names)
    if saved["class"] != type(optimizer).__name__ or len(saved["groups"]) != len(groups):
        raise Error(
            f"The checkpoint is of a {saved['class']} with {len(saved['groups'])} parameter groups, not of a "
            f"{type(optimizer).__name__} with {len(groups)}. Build the same optimizer, or pass none."
        )
    for theirs, ours in zip(saved["groups"], groups, strict=True):
        if differing := set(theirs["parameters"]) ^ set(ours):
            raise Error(
                f"The optimizer's groups differ from the checkpoint's in {listed(differing)}. "
                "Build the optimizer as it was when you saved."
            )
        if "state_dict" in saved and theirs["parameters"] != ours:
            raise Error(
                f"The {saved['class']} has its parameters in another order than when saved. "
                "Build the optimizer as it was when you saved."
            )


def visit(given: Any, state: State, saved: dict[str, Any], read: Read) -> None:
    """Reads all that `restore` will, and changes nothing."""
    names = state.parameter_names()
    for key, each in by_key(given).items():
        for optimizer, theirs in pairs(each, saved[key]):
            _state_dict(optimizer, theirs, state, names, read)


def follow_parameters(given: Any, before: dict[Any, str], state: State) -> None:
    """Loading may have replaced frozen weights, which had these names."""
    now = {name: parameter for parameter, name in state.parameter_names().items()}
    for optimizer in (inner for each in by_key(given).values() for inner in family(each)):
        for group in param_groups(optimizer):
            group["params"][:] = [now.get(before.get(each, ""), each) for each in group["params"]]


def restore(given: Any, state: State, saved: dict[str, Any], read: Read) -> None:
    names = state.parameter_names()
    for key, each in by_key(given).items():
        with staying_linked(each):
            for optimizer, theirs in pairs(each, saved[key]):
                if "state" in theirs:
                    optimizer.state.clear()  # or the old and the new would be in memory together
                whole = _state_dict(optimizer, theirs, state, names, read)
                if "state" in theirs and type(optimizer).load_state_dict is Optimizer.load_state_dict:
                    _load_as_torch_does(optimizer, whole)
                else:
                    optimizer.load_state_dict(whole)


def _state_dict(optimizer: Any, saved: dict[str, Any], state: State, names: dict[Any, str], read: Read) -> Any:
    holders = list(family(optimizer))

    def decode(value: Any) -> Any:
        return trees.decode(value, lambda name: read(name, holders), state)

    if "state_dict" in saved:
        return decode(saved["state_dict"])
    moments, groups, count = {}, [], 0
    for theirs, ours in zip(saved["groups"], param_groups(optimizer), strict=True):
        group = dict(ours, params=list(range(count, count := count + len(ours["params"]))))
        for key, option in decode(theirs["options"]).items():
            is_placed = isinstance(option, Tensor) and isinstance(ours.get(key), Tensor)  # as a capturable lr is
            group[key] = option.to(ours[key].device) if is_placed else option
        for number, parameter in zip(group["params"], ours["params"], strict=True):
            if values := saved["state"].get(names[parameter]):
                moments[number] = {key: decode(value) for key, value in values.items()}
        groups.append(group)
    return {"state": moments, "param_groups": groups}


def _load_as_torch_does(optimizer: Any, whole: Any) -> None:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for group in filter(lambda group: group["params"], whole["param_groups"]):
        # torch searches these numbers for each tensor, which in a list takes quadratic time.
        group["params"] = range(group["params"][0], group["params"][-1] + 1)
    optimizer.load_state_dict(whole)
    # torch casts state to its parameter's dtype, which would round the fp32 state of a bf16 model.
    for number, parameter in enumerate(parameters):
        for key, value in whole["state"].get(number, {}).items():
            loaded = optimizer.state[parameter].get(key)
            if key != "step" and isinstance(value, Tensor) and loaded is not None and loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)


def _names_by_number(whole: Any, groups: list[list[str]]) -> dict[int, str] | None:
    """If a state dict has the form that torch gives it."""
    if not isinstance(whole, dict) or whole.keys() != {"state", "param_groups"}:
        return None
    if [len(group["params"]) for group in whole["param_groups"]] != list(map(len, groups)):
        return None
    names = {
        number: name
        for group, own in zip(whole["param_groups"], groups, strict=True)
        for number, name in zip(group["params"], own, strict=True)
    }
    is_plain = all(isinstance(each, dict) and all(type(key) is str for key in each) for each in whole["state"].values())
    return names if is_plain and whole["state"].keys() <= names.keys() else None


def _groups(optimizer: Any, names: dict[Any, str]) -> list[list[str]]:
    if hasattr(optimizer, "consolidate_state_dict"):
        raise Error(
            "ZeroRedundancyOptimizer keeps its state elsewhere. Consolidate it, and put its state_dict() in extra=."
        )
    groups = [group["params"] for group in param_groups(optimizer)]
    if any(each not in names for group in groups for each in group):
        raise Error("The optimizer holds a parameter that the model does not. Build it after prepare, on this model.")
    return [[names[each] for each in group] for group in groups]


def _tensor_ids(tree: Any) -> set[int]:
    return {id(each) for each in tree_tensors(tree)}


def wrapped(optimizer: Any) -> dict[str, Any]:
    """The optimizers among its attributes, and in its lists and dicts."""
    found: dict[str, Any] = {}
    for name, value in getattr(optimizer, "__dict__", {}).items():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
        for key, each in ((name, value), *((f"{name}.{index}", item) for index, item in enumerate(items))):
            if isinstance(each, Optimizer) and each is not optimizer and each not in found.values():
                found[key] = each
    return found


def family(optimizer: Any) -> Iterator[Any]:
    yield optimizer
    for inner in wrapped(optimizer).values():
        yield from family(inner)


def behind_proxies(optimizer: Any) -> Any:
    """A proxy adds no state, so a run that was saved with one resumes without it."""
    inner = list(wrapped(optimizer).values())
    if not inner and not isinstance(optimizer, Optimizer):
        raise Error(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}. Put other state in extra=.")
    if len(inner) != 1 or hasattr(optimizer, "consolidate_state_dict"):
        return optimizer
    shares_state = getattr(optimizer, "state", None) is inner[0].state
    is_proxy = not hasattr(optimizer, "state_dict") or (
        shares_state and optimizer.state_dict().keys() == inner[0].state_dict().keys()
    )
    return behind_proxies(inner[0]) if is_proxy else optimizer


def param_groups(optimizer: Any) -> list[dict[str, Any]]:
    groups = getattr(optimizer, "param_groups", None)
    return [group for each in wrapped(optimizer).values() for group in param_groups(each)] if groups is None else groups


def saved_part(optimizer: Any, saved: dict[str, Any]) -> Any:
    """Format 1 has only the inner one, as does a run that had no wrapper yet."""
    optimizer = behind_proxies(optimizer)
    return next((each for each in family(optimizer) if type(each).__name__ == saved["class"]), optimizer)


def pairs(optimizer: Any, saved: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each optimizer that has state of its own in the checkpoint, with that state. Inner ones come first."""
    optimizer = saved_part(optimizer, saved)
    inner = wrapped(optimizer)
    for attribute, theirs in saved.get("wrapped", {}).items():
        if attribute not in inner:
            raise Error(
                f"The checkpoint's {saved['class']} wraps a {theirs['class']} as .{attribute}. "
                "Build the optimizer as it was when you saved."
            )
        yield from pairs(inner[attribute], theirs)
    yield optimizer, saved


@contextlib.contextmanager
def staying_linked(optimizer: Any) -> Iterator[None]:
    """Loading gives an optimizer new tables. A wrapper that kept the old ones would no longer set the learning rate."""
    links = [
        (outer, inner, table)
        for outer in family(optimizer)
        for inner in wrapped(outer).values()
        for table in ("param_groups", "state")
        if vars(outer).get(table) is getattr(inner, table)
    ]
    yield
    for outer, inner, table in reversed(links):
        setattr(outer, table, getattr(inner, table))
