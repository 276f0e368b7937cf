"""Noticing that a forward computed with a training layer's float weight, and never called the layer.

During a forward, a weight that someone else reads gets a subclass that reports its first use, and then has its own
class again. A forward that only calls its layers pays nothing per op. Compiled code is not watched.
"""

import functools
import threading
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge._torch.dispatch import without_torch_function
from fp8bridge._torch.pytree import tree_leaves

BYPASSED = "_fp8bridge_bypassed"  # on a layer, until it is called again


class _Forward(threading.local):
    root: nn.Module | None = None

    def begin(self, root: nn.Module) -> None:
        self.root = root
        self.called: set[nn.Module] = set()
        self.used: set[nn.Module] = set()
        self.watched: dict[int, tuple[Tensor, type, nn.Module]] = {}


_forward = _Forward()


def begin(root: nn.Module) -> bool:
    """False inside another watched forward."""
    if _forward.root is root:
        end(root)  # an interrupt ended its last one
    if _forward.root is None:
        _forward.begin(root)
    return _forward.root is root


def end(root: nn.Module) -> set[nn.Module]:
    """The layers that were bypassed."""
    if _forward.root is not root:
        return set()
    for key in list(_forward.watched):
        _release(key)
    bypassed = _forward.used - _forward.called
    vars(_forward).clear()
    return bypassed


def note_call(layer: nn.Module) -> None:
    if torch.compiler.is_compiling():
        return
    vars(layer).pop(BYPASSED, None)
    if _forward.root is not None:
        _forward.called.add(layer)
        for key in [key for key, (_, _, owner) in _forward.watched.items() if owner is layer]:
            _release(key)


def note_read(layer: nn.Module, weight: Any) -> None:
    if torch.compiler.is_compiling() or _forward.root is None or layer in _forward.called:
        return
    if isinstance(weight, Tensor) and id(weight) not in _forward.watched:
        _forward.watched[id(weight)] = (weight, type(weight), layer)
        weight.__class__ = _reporting(weight.__class__)


def _release(key: int) -> tuple[Tensor, nn.Module]:
    weight, cls, layer = _forward.watched.pop(key)
    weight.__class__ = cls
    return weight, layer


@functools.cache
def _reporting(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__slots__": (), "__torch_function__": classmethod(_on_use)})


def _on_use(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    keys = () if torch.compiler.is_compiling() or _forward.root is None else map(id, tree_leaves((args, kwargs)))
    read = [_release(key) for key in keys if key in _forward.watched]
    if not read:
        with without_torch_function():
            return func(*args, **kwargs or {})
    out = func(*args, **kwargs or {})
    name = getattr(func, "__name__", "")
    is_template = name.startswith("new_") or name.endswith("_like") or (name in ("to", "type_as") and len(args) > 1)
    for weight, layer in read:
        takes_values = not is_template or (args[0] is weight and name in ("to", "type_as"))
        if takes_values and any(isinstance(each, Tensor) and each.numel() > 1 for each in tree_leaves(out)):
            _forward.used.add(layer)
        else:  # its dtype, say, or its norm
            note_read(layer, weight)
    return out
