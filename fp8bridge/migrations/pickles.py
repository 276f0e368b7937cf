"""The names in old pickles, whose modules no longer exist."""

import pkgutil
import sys
import types
from typing import Any

import torch

from fp8bridge.tensor import serialization
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE

_RETIRED, _QUANTIZE_ON_LOAD = f"{__name__}:retired_hook", "fp8bridge.planning.conversion:quantize_on_load"
# For each old module, its new name, or where each of its names is now.
_MOVED: dict[str, str | dict[str, str]] = {
    "fp8bridge.scaled": {},
    "fp8bridge.scaled.tensor": {"Fp8Tensor": f"{__name__}:TensorWithRecipeName"},
    "fp8bridge.scaled.recipes": {name: f"fp8bridge.tensor.recipes:{name}" for name in ("Product", "TrainingRecipe")},
    "fp8bridge.scaled.layers": {name: f"fp8bridge.layers.classes:{name}" for name in ("Fp8Layer", "_new_layer")},
    "fp8bridge.reporting": {name: f"fp8bridge.diagnostics.report:{name}" for name in ("Layer", "Report")},
    "fp8bridge.comparison": {
        name: f"fp8bridge.diagnostics.layer_errors:{name}" for name in ("Comparison", "LayerError")
    },
    "fp8bridge.patches.quantization_config": {
        name: f"fp8bridge.integrations.config:{name}" for name in ("Fp8Config", "_Method")
    },
    **{
        old: {"Fp8Quantizer": f"fp8bridge.integrations.{name}.quantizer:{name.title()}Fp8Quantizer"}
        for name in ("transformers", "diffusers")
        for old in (f"fp8bridge.patches.{name}.quantizer", f"fp8bridge.integrations.{name}_quantizer")
    },
    "fp8bridge.patches.diffusers.fusion": "fp8bridge.integrations.diffusers.fusion",
    "fp8bridge.integrations.fusion": "fp8bridge.integrations.diffusers.fusion",
    "fp8bridge.kernels.formats": "fp8bridge.kernels.scaling",
    "fp8bridge.formats.origin": "fp8bridge.formats.source.origin",
    "fp8bridge.formats.reader": "fp8bridge.formats.read.reader",
    "fp8bridge.formats.convention": {"Layout": "fp8bridge.formats.conventions.protocol:ScaleLayout"},
    "fp8bridge.patches.peft_merging": {"Unmerged": "fp8bridge.integrations.peft_merging:Unmerged"},
    "fp8bridge.formats.state_dicts": {"_before_load": "fp8bridge.formats.read.reader:decode_on_load"},
    "fp8bridge.planning.applying": {"quantize_on_load": _QUANTIZE_ON_LOAD},
    "fp8bridge.planning.float_experts": {"_before_load": _RETIRED},
    "fp8bridge.planning.stored_heads": {"_before_load": _RETIRED},
    "fp8bridge.planning.watching": {
        "_before_forward": "fp8bridge.planning.checks:_before_forward",
        "_after_forward": _RETIRED,
    },
}


def retired_hook(*unused: object) -> None:
    """Stands for the hooks that models no longer get."""


class TensorWithRecipeName(Fp8Tensor):
    """The weight of release 0.1, whose recipe was a name. It turns into today's as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = Fp8Tensor  # type: ignore[assignment]
        vars(self).update(state, recipe=STORAGE[state["recipe"]])
        serialization.settle(self)
        serialization.notify_unpickled(self)


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        moved = _MOVED[self.__name__]
        if isinstance(moved, str) and not name.startswith("__"):
            return pkgutil.resolve_name(f"{moved}:{name}")
        if isinstance(moved, dict) and name in moved:
            return pkgutil.resolve_name(moved[name])
        raise AttributeError(name)


def install() -> None:
    for name in _MOVED:
        sys.modules[name] = _MovedModule(name)
    vars(sys.modules["fp8bridge.preparing"])["_quantize_on_load"] = pkgutil.resolve_name(_QUANTIZE_ON_LOAD)
    vars(sys.modules["fp8bridge.kernels.cast_cache"]).update(open_for=retired_hook, close_for=retired_hook)
    vars(sys.modules["fp8bridge.kernels.proofs"])["NoFallback"] = object
    vars(sys.modules["fp8bridge.scaled"])["__path__"] = []
    # With weights_only, torch imports nothing, and knows a class by the path that it claims.
    TensorWithRecipeName.__module__ = "fp8bridge.scaled.tensor"
    TensorWithRecipeName.__name__ = TensorWithRecipeName.__qualname__ = "Fp8Tensor"
    torch.serialization.add_safe_globals([TensorWithRecipeName])
