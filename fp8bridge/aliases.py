"""The names in old pickles, whose modules no longer exist. `tests/data` holds a file that needs each."""

import importlib
import sys
import types
from typing import Any

import torch

from fp8bridge.tensor import serialization
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE

_MOVED = {
    "fp8bridge.scaled": {},
    "fp8bridge.scaled.tensor": {"Fp8Tensor": f"{__name__}:TensorWithRecipeName"},
    "fp8bridge.scaled.recipes": {name: f"fp8bridge.tensor.recipes:{name}" for name in ("Product", "TrainingRecipe")},
    "fp8bridge.scaled.layers": {name: f"fp8bridge.layers.classes:{name}" for name in ("Fp8Layer", "_new_layer")},
    "fp8bridge.reporting": {name: f"fp8bridge.diagnostics.report:{name}" for name in ("Layer", "Report")},
    "fp8bridge.comparison": {
        name: f"fp8bridge.diagnostics.layer_errors:{name}" for name in ("Comparison", "LayerError")
    },
}


class TensorWithRecipeName(Fp8Tensor):
    """The weight of release 0.1, whose recipe was a name. It turns into today's as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = Fp8Tensor  # type: ignore[assignment]
        vars(self).update(state, recipe=STORAGE[state["recipe"]])
        serialization.settle(self)
        serialization.notify_unpickled(self)


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(name)
        module, _, attribute = _MOVED[self.__name__][name].partition(":")
        return getattr(importlib.import_module(module), attribute)


def install() -> None:
    for name in _MOVED:
        sys.modules[name] = _MovedModule(name)
    vars(sys.modules["fp8bridge.scaled"])["__path__"] = []
    # With weights_only, torch imports nothing, and knows a class by the path that it claims.
    TensorWithRecipeName.__module__ = "fp8bridge.scaled.tensor"
    TensorWithRecipeName.__name__ = TensorWithRecipeName.__qualname__ = "Fp8Tensor"
    torch.serialization.add_safe_globals([TensorWithRecipeName])
