"""Taking a model with stored weights back to a float one that has their values."""

import torch
from torch import nn

from fp8bridge import adapters
from fp8bridge._torch import fsdp
from fp8bridge.layers import experts, offloading, storing
from fp8bridge.parallel import dtensors
from fp8bridge.planning import marks, targets, watching
from fp8bridge.tensor.wrappers import dequantized, is_fp8


@torch.inference_mode(False)
@torch.no_grad()
def dequantize(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """The weights train again, unless the model has been frozen around an adapter or as a whole."""
    fsdp.reshard(model)
    with offloading.onloaded(model):
        found, weights = targets.find(model), storing.Weights(model)
        floats = {name: each for name, each in model.named_parameters() if not is_fp8(dtensors.local_part(each))}
        has_adapter = any(hasattr(each, "base_layer") for each in model.modules())
        trains = not has_adapter and (not floats or any(each.requires_grad for each in floats.values()))
        for target in found:
            if marks.was_stored(target):
                experts.revert(target.module)
            if is_fp8(local := dtensors.local_part(target.weight)):
                values = dtensors.with_local(target.weight, dequantized(local, dtype).contiguous())
                weights.replace(target.module, target.parameter, values).requires_grad_(trains)
        for target in found:
            marks.clear(target)
    for module in model.modules():
        for backend in adapters.concerned_with(module):
            backend.stop_rounding(module)
    watching.forget(model)
