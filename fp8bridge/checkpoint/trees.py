"""Nested Python values as JSON and tensors, so that nothing has to be pickled."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fp8bridge.adapters import gather_weight, optimizer_states
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors
from fp8bridge.planning.state import State, plain

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, bytes, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}


class Encoder:
    """Collects the tensors in trees. For one that goes with a parameter, it notes which, so that it reshards alike."""

    def __init__(self, state: State) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.likes: dict[str, str] = {}
        self.model, self.names = state.tensors, state.parameter_names()
        self.numbered: Sequence[Tensor] | None = None  # an optimizer's parameters, while its state is being encoded
        every = list(self.names)
        self.by_count = {len(each): each for each in ([p for p in every if p.requires_grad], every)}
        self.by_form = {_form(parameter): self.names[parameter] for parameter in reversed(every)}

    def encode(self, value: Any, name: str, like: str | None = None) -> Any:
        """Tensors get names that start with `name`. Anything but a list becomes `{kind: content}`."""
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return {"float": repr(value)}  # JSON has no infinity
        if kind is list or kind in _SEQUENCES.values():
            likes = [like] * len(value) if like else [self.names[p] for p in self._in_order(len(value))]
            items = [self.encode(item, f"{name}/{i}", likes[i] if likes else None) for i, item in enumerate(value)]
            return items if kind is list else {kind.__name__: items}
        if kind in _MAPPINGS.values() or (kind is collections.defaultdict and self.numbered is not None):
            pairs = [self._pair(key, item, name, like) for key, item in value.items()]
            return {kind.__name__ if kind in _MAPPINGS.values() else "dict": pairs}
        if kind.__module__ == "numpy" and value.dtype.kind in "biuf":
            return {"numpy": self.encode(torch.from_numpy(np.require(value, requirements=["C", "W"])), name)}
        if isinstance(value, Tensor):
            return {"tensor": self._add(value, name, like)}
        raise Error(
            f"{name} is a {kind.__name__}, which a checkpoint cannot hold. Use numbers, strings, tensors, and "
            "lists and dicts of them: for an object, its state_dict()."
        )

    def _in_order(self, count: int) -> Sequence[Any]:
        """The parameters that a list of that length may run parallel to."""
        return self.numbered if self.numbered and len(self.numbered) == count else self.by_count.get(count, ())

    def _pair(self, key: Any, item: Any, name: str, like: str | None) -> list[Any]:
        if isinstance(key, nn.Parameter) and key in self.names:
            return [{"parameter": self.names[key]}, self.encode(item, f"{name}/{self.names[key]}", self.names[key])]
        if isinstance(key, str):  # torch's AveragedModel, like DDP, puts "module." in front
            like = next((each for each in (plain(key), plain(key).removeprefix("module.")) if each in self.model), like)
        elif type(key) is int and like is None and 0 <= key < len(self.numbered or ()):
            like = self.names[self.numbered[key]]  # type: ignore[index]
        return [self.encode(key, f"{name}/key"), self.encode(item, f"{name}/{key!r}", like)]

    def _add(self, tensor: Tensor, name: str, like: str | None) -> str:
        local, is_of_optimizer = gather_weight.unwrapped(dtensors.local_part(tensor)), self.numbered is not None
        if type(local) not in (Tensor, nn.Parameter) and not (is_of_optimizer and optimizer_states.moment(local)):
            remedy = "Use its own state_dict and torch.save" if is_of_optimizer else "Pass its float values instead"
            raise Error(f"{name} is a {type(local).__name__}, which a checkpoint cannot hold. {remedy}.")
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        if tensor.dim() and (is_of_optimizer or dtensors.is_sharded(tensor)):
            like = like if like and _goes_with(tensor, self.model[like]) else self.by_form.get(_form(tensor))
            self.likes |= {} if like is None else {name: like}
        return name


def _form(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tuple(tensor.placements) if dtensors.is_sharded(tensor) else None


def _goes_with(tensor: Tensor, parameter: Tensor) -> bool:
    """Also if it has been reduced along some dimensions, as Adafactor's state is."""
    sizes = zip(tensor.shape, parameter.shape, strict=False)
    is_alike = dtensors.is_sharded(tensor) == dtensors.is_sharded(parameter) and tensor.dim() == parameter.dim()
    return is_alike and all(size in (1, whole) for size, whole in sizes)


def decode(value: Any, read: Callable[[str], Tensor], state: State) -> Any:
    if isinstance(value, list):
        return [decode(item, read, state) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(content, read, state)))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(content, read, state))
    if kind == "numpy":
        return decode(content, read, state).numpy()[()]
    leaves: dict[str, Callable[[str], Any]] = {"float": float, "tensor": read, "parameter": state.tensors.__getitem__}
    return leaves[kind](content)
