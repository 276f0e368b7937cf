"""PEFT's LoRA layers under tensor parallelism. An adapter's matrix that meets the base's shards is split like them."""

from typing import Any

from torch import nn

from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors, tp_plans


def base_of(module: nn.Module) -> nn.Module:
    return (
        getattr(module, "base_layer", module) if isinstance(getattr(module, "lora_A", None), nn.ModuleDict) else module
    )


def adapter_styles(path: str, layer: Any, style: Any, dim: int) -> dict[str, Any]:
    """For the adapters that are still whole. `dim` is the one of the base's weight that `style` splits."""
    if not isinstance(layer.base_layer, nn.Linear) or layer.lora_variant or (dim and any(layer.lora_bias.values())):
        raise Error(
            f"{path} has an adapter that tensor parallelism cannot split. Use plain LoRA on linear layers, without "
            "DoRA or lora_bias, or shard the model over 'dp_shard' instead."
        )
    split, whole = ("lora_A", "lora_B") if dim else ("lora_B", "lora_A")
    # Under sequence parallelism, the other matrix sees only this rank's tokens.
    sees_some_tokens = (style.output_layouts if dim else style.input_layouts)[0].is_shard()
    names = [name for name, each in layer.lora_A.items() if not dtensors.is_sharded(each.weight)]
    styles = {f"{path}.{split}.{name}": style for name in names}
    return styles | {f"{path}.{whole}.{name}": tp_plans.ON_SHARDS for name in names if sees_some_tokens}


def take_whole_tensors(adapter: nn.Module, state: dict[str, Any], prefix: str, *unused: object) -> None:
    """A hook for `load_state_dict`, because an adapter's file holds plain tensors."""
    for name, parameter in adapter.named_parameters():
        if prefix + name in state and not dtensors.is_sharded(value := state[prefix + name]):
            state[prefix + name] = dtensors.shard_like(value.to(parameter.device), parameter)
