"""Plain pickles of tensors, which torch's own safe loader cannot read. They are walked, and no tensor is built."""

import collections
import enum
import io
import pickle
from types import ModuleType
from typing import Any

_PICKLES_IN_A_STORAGE = 5  # torch's legacy format: a magic number, a version, the system, the storage, and its keys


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


class _StorageUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> None:
        if module not in ("torch", "torch.storage") or not (name.isidentifier() and name.endswith("Storage")):
            raise TypeError(name)

    def persistent_load(self, key: object) -> None:
        pass


def _storage(data: bytes) -> None:
    if not data.startswith(pickle.PROTO):  # torch would take it for another format
        raise TypeError(data[:4])
    file = io.BytesIO(data)
    for _ in range(_PICKLES_IN_A_STORAGE):
        _StorageUnpickler(file).load()


def _member(cls: Any, name: str) -> Any:
    """Some versions of Python pickle a member of an enum as a call of `getattr`."""
    if not issubclass(cls, enum.Enum):
        raise TypeError(cls)
    return cls[name]


_HARMLESS: dict[tuple[str, str], Any] = {
    ("builtins", "getattr"): _member,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): lambda *parts: None,
    ("torch.storage", "_load_from_bytes"): _storage,
}
