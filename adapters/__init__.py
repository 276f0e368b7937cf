"""The backends, behind one small protocol. A backend's package is imported only when it is used."""

import importlib

from torch import nn

from fp8bridge.adapters.protocol import Adapter, Scheme
from fp8bridge.errors import Error
from fp8bridge.parallel.dtensors import local_part

_MODULES = {"native": "native", "torchao": "torchao.backend"}
NAMES = tuple(_MODULES)


def load(name: str) -> Adapter:
    try:
        adapter: Adapter = importlib.import_module(f"{__name__}.{_MODULES[name]}").ADAPTER
    except ImportError as error:
        raise Error(
            f"backend='{name}' needs a package that is missing or too old ({error}). "
            f"Install fp8bridge with its extra, fp8bridge[{name}], or use backend='native'."
        ) from error
    return adapter


def carried(module: nn.Module) -> Scheme | None:
    """The FP8 scheme that a layer has, whoever gave it that."""
    for name in NAMES:
        scheme = load(name).carried(module) if _may_carry(name, module) else None
        if scheme is not None:
            return scheme
    return None


def _may_carry(backend: str, module: nn.Module) -> bool:
    if backend == "native":
        return True
    classes = (*type(module).__mro__, *(type(local_part(weight)) for weight in module.parameters(recurse=False)))
    return any(backend in cls.__module__.split(".") for cls in classes)
