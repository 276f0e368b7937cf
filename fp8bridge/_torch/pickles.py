"""Plain pickles of tensors, which torch's own safe loader cannot read."""

import collections
import enum
import io
import pickle
from types import ModuleType
from typing import Any

import torch


def holds_only_data(data: bytes, classes: ModuleType) -> bool:
    """Whether a pickle builds nothing but Python values, tensors, and instances of one module's classes."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            own = vars(classes).get(name) if module == classes.__name__ else None
            return own if isinstance(own, type) and own.__module__ == module else _HARMLESS[module, name]

    try:
        Unpickler(io.BytesIO(data)).load()
    except Exception:
        return False
    return True


def _member(cls: Any, name: str) -> Any:
    """Some versions of Python pickle a member of an enum as a call of `getattr`."""
    if not issubclass(cls, enum.Enum):
        raise TypeError(cls)
    return cls[name]


_HARMLESS: dict[tuple[str, str], Any] = {
    ("builtins", "getattr"): _member,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch.storage", "_load_from_bytes"): lambda data: torch.load(io.BytesIO(data), weights_only=True),
}
