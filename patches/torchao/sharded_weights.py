"""`quantize_` on a sharded model puts DTensors inside its FP8 tensors, where FSDP and the kernels cannot use them.

On an offloaded model it quantizes only the placeholders.
"""

import contextvars
from typing import Any

import torch
from torch import nn

from fp8bridge._torch import fsdp
from fp8bridge.layers import storing
from fp8bridge.parallel import dtensors
from fp8bridge.patches.accelerate import offloaded
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import targets
from fp8bridge.tensor.wrappers import is_fp8

_walking = contextvars.ContextVar("walking", default=False)


def _has_defect() -> bool:
    from torchao.quantization import quant_api

    return not hasattr(quant_api, "DTensor")


def _edits() -> list[Edit]:
    from torchao.quantization import quant_api

    from fp8bridge.adapters.torchao import weights as classes

    upstream = quant_api._replace_with_custom_fn_if_matches_filter
    classes.classes()

    def walk(model: nn.Module, quantize: Any, *args: Any, **kwargs: Any) -> Any:
        if _walking.get():  # it calls itself
            return upstream(model, quantize, *args, **kwargs)
        fsdp.reshard(model)
        weights = storing.Weights(model)

        def quantize_whole(module: Any, *options: Any) -> Any:
            if not (isinstance(module, nn.Linear) and dtensors.is_sharded(module.weight)):
                return quantize(module, *options)
            if is_fp8(dtensors.local_part(module.weight)):  # tied to one that is done
                return module
            stand_in = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
            stand_in.weight = nn.Parameter(dtensors.whole(module.weight), requires_grad=False)
            stored: Any = getattr(quantize(stand_in, *options), "weight", None)
            if not is_fp8(stored):
                return quantize(module, *options)
            with torch.no_grad():
                weights.replace(module, "weight", dtensors.shard_like(stored, module.weight))
            return module

        token = _walking.set(True)
        try:
            out = upstream(model, quantize_whole, *args, **kwargs)
        finally:
            _walking.reset(token)
        stored = [each for each in targets.find(model) if is_fp8(each.matrix)]
        offloaded.check(model, stored)
        offloaded.store(model, stored)
        return out

    return [Edit(quant_api, "_replace_with_custom_fn_if_matches_filter", walk)]


PATCH = Patch(
    name="torchao-sharded-weights",
    module="torchao",
    errors=[
        "'Float8Tensor' object has no attribute '_local_tensor'",
        "'AffineQuantizedTensor' object has no attribute '_local_tensor'",
    ],
    report_url=None,
    has_defect=_has_defect,
    edits=_edits,
)
