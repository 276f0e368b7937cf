"""Nested Python values as JSON and tensors, so that nothing has to be pickled."""

import collections
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge.errors import Error

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, bytes, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Tensors go into `tensors`, under names that start with `name`. Anything but a list becomes `{kind: content}`."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return {"float": repr(value)}  # JSON has no infinity
    if kind is list or kind in _SEQUENCES.values():
        items = [encode(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return items if kind is list else {kind.__name__: items}
    if kind in _MAPPINGS.values():
        pairs = [
            [encode(key, f"{name}/key", tensors), encode(item, f"{name}/{key!r}", tensors)]
            for key, item in value.items()
        ]
        return {kind.__name__: pairs}
    if kind.__module__ == "numpy" and value.dtype.kind in "biuf":
        return {"numpy": encode(torch.tensor(value.copy()), name, tensors)}
    if kind in (Tensor, nn.Parameter):
        tensors[name] = value.detach()
        return {"tensor": name}
    raise Error(
        f"{name} is a {kind.__name__}, which a checkpoint cannot hold. Use numbers, strings, whole tensors, and "
        "lists and dicts of them: for an object, its state_dict()."
    )


def decode(value: Any, read: Any) -> Any:
    """`read(name)` gives a tensor."""
    if isinstance(value, list):
        return [decode(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(content, read)))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(content, read))
    if kind == "numpy":
        return decode(content, read).numpy()[()]
    return {"float": float, "tensor": read}[kind](content)
