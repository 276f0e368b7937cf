"""The wrappers that PEFT puts around a layer, of the kinds that an export or a conversion can see through."""

import copy
import json
import sys
from collections.abc import Collection
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from fp8bridge.errors import Error, listed

_KEEPING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of the ways to initialise an adapter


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


def added_to(layer: Any, parameters: Collection[str]) -> list[str]:
    """Returns those of a base layer's parameters beside which a LoRA layer's forward has an adapter."""
    if layer.merged and layer.disable_adapters:
        raise Error("The model's adapter is merged, and yet disabled. Call unmerge_adapter() first.")
    if layer.merged or layer.disable_adapters:
        return []
    if (weight := getattr(layer, "parameter_name", "weight")) not in parameters:
        raise Error(
            f"A LoRA on a {type(layer.get_base_layer()).__name__} cannot be added as its weights are written. "
            "Load the model with it, call merge_and_unload(), and export that."
        )
    return [weight, "bias"] if "bias" in parameters and any(layer.lora_bias.values()) else [weight]


def merge_unrecorded(layer: Any) -> None:
    """Adds the active adapters to the base layer's weights by PEFT's own code, and leaves the layer unmerged."""
    before = layer.merged_adapters, layer._caches
    layer.merged_adapters, layer._caches = map(copy.copy, before)
    try:
        layer.merge()
    finally:
        layer.merged_adapters, layer._caches = before


def expert_delta(layer: Any, expert: int) -> Tensor:
    """Returns what the adapter adds to one expert of a stack, as a stack of one, in fp32."""
    (adapter,) = layer.active_adapters
    left, right, scaling = layer.get_delta_factors(adapter)
    delta: Tensor = left[expert, None].float() @ right[expert, None].float() * scaling
    return delta


def load_lora(model: nn.Module, adapter: str) -> str:
    """Loads a LoRA adapter into a model, from a folder or by its name on the Hub, and returns its config as text."""
    try:
        import peft
    except ImportError as error:
        raise Error(f"An adapter needs PEFT, which is missing ({error}). Install peft.") from error
    try:
        config = peft.PeftConfig.from_pretrained(adapter)
    except (OSError, ValueError, TypeError) as error:
        raise Error(f"{adapter} is no PEFT adapter ({error}). Pass its folder, or its name on the Hub.") from error
    if config.peft_type != peft.PeftType.LORA or config.init_lora_weights not in _KEEPING_THE_BASE:
        raise Error(
            f"{adapter} is no LoRA adapter, or one that changes its base as it is built. "
            "Load the model with it, call merge_and_unload(), and export that."
        )
    settings = json.dumps(config.to_dict(), default=sorted, sort_keys=True)
    options = {"low_cpu_mem_usage": True, "autocast_adapter_dtype": False}
    try:
        loaded = peft.PeftModel(model, config, **options).load_adapter(
            adapter, "default", torch_device="cpu", **options
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise Error(f"The adapter {adapter} cannot be loaded into this base: {error}") from error
    if odd := [*loaded.missing_keys, *loaded.unexpected_keys]:
        raise Error(f"The adapter {adapter} and the base differ in {listed(odd)}. Pass the base that it was tuned on.")
    return settings


def adapter_modules(layer: Any) -> list[nn.Module]:
    """Returns the modules that hold a LoRA layer's own weights."""
    return [each for name, each in layer.named_modules() if name.partition(".")[0] not in ("", "base_layer")]
