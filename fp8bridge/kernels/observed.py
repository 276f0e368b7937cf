"""The name of the kernel that last multiplied by each stored weight, for the report.

It is filed weakly under the memory of the weight's codes, which views share. So no copy or pickle takes it along.
"""

import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_by_storage = WeakIdKeyDictionary()  # a list of one name
_by_id: dict[int, list[str | None]] = {}  # the same lists by the codes' id, which is quick enough for every call


def note(codes: Tensor, name: str | None) -> None:
    if torch.compiler.is_compiling() or type(codes) is not Tensor:
        return
    if id(codes) not in _by_id:
        weakref.finalize(codes, _by_id.pop, id(codes), None)
        _by_id[id(codes)] = _by_storage.setdefault(codes.untyped_storage(), [None])
    _by_id[id(codes)][0] = name


def forget(codes: Tensor) -> None:
    """Stacked experts are back on their grouped kernel, as after an adapter has been merged."""
    if not torch.compiler.is_compiling() and (_by_storage or _by_id) and type(codes) is Tensor:
        _filed(codes)[0] = None


def kernel_of(codes: Tensor) -> str | None:
    return _filed(codes)[0]


def _filed(codes: Tensor) -> list[str | None]:
    """Looks by id too, since on torch 2.5 the garbage collector ends weak references to a storage that still lives."""
    return _by_storage.get(codes.untyped_storage()) or _by_id.get(id(codes), [None])
