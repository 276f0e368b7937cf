"""The wrappers that PEFT puts around a layer, of the kinds that an export can see through."""

import copy
import sys
from typing import Any

from fp8bridge.errors import Error


def child_in_use(module: Any) -> str | None:
    """Returns the path of the layer that a wrapper runs, or None if the module is no such wrapper."""
    if "peft" not in sys.modules:
        return None
    if isinstance(module, sys.modules["peft.tuners.lora"].LoraLayer):
        return "base_layer"
    if not isinstance(module, sys.modules["peft.utils"].ModulesToSaveWrapper):
        return None
    copies = [f"modules_to_save.{name}" for name in module.active_adapters if name in module.modules_to_save]
    return copies[0] if copies and not module.disable_adapters else "original_module"


def adds_to(layer: Any, parameter: str) -> bool:
    """Returns whether a LoRA layer's forward has an adapter beside that parameter of its base layer."""
    if layer.merged and layer.disable_adapters:
        raise Error("The model's adapter is merged, and yet disabled. Call unmerge_adapter() first.")
    is_own = getattr(layer, "parameter_name", None) in (None, parameter)
    return is_own and not (layer.merged or layer.disable_adapters)


def merge_unrecorded(layer: Any) -> None:
    """Adds the active adapters to the base layer's weights by PEFT's own code, and leaves the layer unmerged."""
    before = layer.merged_adapters, layer._caches
    layer.merged_adapters, layer._caches = map(copy.copy, before)
    try:
        layer.merge()
    finally:
        layer.merged_adapters, layer._caches = before
