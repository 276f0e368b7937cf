"""The backends, behind one small protocol. A backend's package is imported only when it is used."""

import importlib

from torch import Tensor, nn

from fp8bridge.adapters.protocol import Adapter, Scheme
from fp8bridge.errors import Error
from fp8bridge.layers.classes import is_conv1d
from fp8bridge.parallel.dtensors import local_part, through_whole

_MODULES = {"native": "native", "torchao": "torchao.backend", "modelopt": "modelopt.backend", "te": "te.backend"}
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
    for name in reversed(NAMES):  # another backend may hold its weight as a native tensor
        scheme = load(name).carried(module) if _may_carry(name, module) else None
        if scheme is not None:
            return scheme
    return None


def rounded_by(module: nn.Module) -> str | None:
    """The backend that rounds the weights of a module that carries no scheme, such as stacked experts."""
    return next((name for name in NAMES if _may_carry(name, module) and load(name).rounds(module)), None)


def stored(module: nn.Module, weight: Tensor, scheme: Scheme) -> Tensor:
    """A layer's weight in FP8. A sharded one gets the codes and scales that it would get whole, by a collective."""

    def quantize(whole: Tensor) -> Tensor:
        if is_conv1d(type(module)):
            return load(scheme.backend).quantize(whole.t(), scheme, module).t()
        return load(scheme.backend).quantize(whole, scheme, module)

    return through_whole(weight, quantize)


def _may_carry(backend: str, module: nn.Module) -> bool:
    if backend == "native":
        return True
    classes = (*type(module).__mro__, *(type(local_part(weight)) for weight in module.parameters(recurse=False)))
    return any(backend in cls.__module__.split(".") for cls in classes)
