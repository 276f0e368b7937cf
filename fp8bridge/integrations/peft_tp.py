"""PEFT knows nothing of the shards of a prepared model. Each rank would train an adapter of its own."""

import functools
from typing import Any

from fp8bridge import records
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.errors import Error
from fp8bridge.layers import storing
from fp8bridge.parallel import dtensors, tp
from fp8bridge.parallel.fsdp import late_parameters
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import static_scales, targets


def _edits() -> list[Edit]:
    from peft.tuners.lora import layer
    from peft.tuners.lora.dora import DoraLinearLayer
    from peft.tuners.tuners_utils import BaseTuner

    upstream_inject, upstream_sizes = BaseTuner.inject_adapter, getattr(layer, "_get_in_out_features", None)

    upstream_dora = DoraLinearLayer.update_layer

    def initialize_dora(dora: Any, *, base_layer: Any, **options: Any) -> None:
        """It takes the norms of the whole weight."""
        is_sharded = fsdp.is_managed(base_layer) and dtensors.is_sharded(own_parameters(base_layer).get("weight"))
        with storing.in_fp32([(base_layer, "weight")] if is_sharded else []):
            upstream_dora(dora, base_layer=base_layer, **options)

    def sizes(module: Any) -> Any:
        return (module.in_features, module.out_features) if _is_split_linear(module) else upstream_sizes(module)  # type: ignore[misc]

    @functools.wraps(upstream_inject)
    def inject(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        is_split = any(records.of(each).tp_style for each in model.modules())
        is_sharded = bool(fsdp.records(model)) and any(map(targets.scheme_of, targets.find(model)))
        if is_split:
            _check(tuner.peft_config[adapter_name], upstream_sizes is not None)
        if is_sharded:
            fsdp.reshard(model)
        earlier = late_parameters.places(model) if is_sharded else set()
        static_scales.check(model)  # scales that have just been loaded are those of the model without the adapter
        out = upstream_inject(tuner, model, adapter_name, *args, **kwargs)
        if is_split:
            tp.follow_adapters(model)
        if is_sharded:
            late_parameters.adopt(model, earlier)
        static_scales.check(model)
        return out

    return [
        Edit(BaseTuner, "inject_adapter", inject),
        Edit(DoraLinearLayer, "update_layer", initialize_dora),
        *([Edit(layer, "_get_in_out_features", sizes)] if upstream_sizes else []),
    ]


def _is_split_linear(module: Any) -> bool:
    return records.of(module).tp_style is not None and hasattr(module, "in_features")


def _check(config: Any, knows_sizes: bool) -> None:
    """Before PEFT changes anything."""
    remedy = "Attach the adapter first, and then pass the model to prepare with its mesh."
    if config.peft_type != "LORA" or config.use_dora or getattr(config, "lora_bias", False):
        raise Error("Tensor parallelism splits only plain LoRA adapters. Shard the model over 'dp_shard' instead.")
    if not knows_sizes or config.init_lora_weights not in (True, False, "gaussian"):
        raise Error(f"This PEFT, or this init_lora_weights, cannot take layers that are tensor parallel. {remedy}")


PATCH = Patch(
    name="peft-tensor-parallel",
    module="peft",
    errors=["No error: LoRA that is attached after FSDP2 or tensor parallelism trains another adapter on each rank"],
    edits=_edits,
)
