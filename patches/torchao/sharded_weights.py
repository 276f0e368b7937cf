"""`quantize_` on a sharded model puts DTensors inside its FP8 tensors, where FSDP and the kernels cannot use them.

On an offloaded model it quantizes only the placeholders.
"""

import contextvars
from typing import Any

import torch
from torch import nn

from fp8bridge._torch import fsdp
from fp8bridge.layers import offloading, storing
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import offloaded, targets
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

    def walk(model: nn.Module, quantize: Any, filter_fn: Any, *args: Any, **kwargs: Any) -> Any:
        if _walking.get():  # it calls itself
            return upstream(model, quantize, filter_fn, *args, **kwargs)
        fsdp.reshard(model)
        weights, has_checked = storing.Replacer(model), not _is_offloaded(model)

        def quantize_whole(module: Any, *options: Any) -> Any:
            nonlocal has_checked
            if not has_checked and _gives_fp8(module, quantize, options):  # before the first layer changes
                has_checked = True
                offloaded.check(model, [each for each in targets.find(model) if filter_fn(each.module, each.paths[0])])
            if not (isinstance(module, nn.Linear) and dtensors.is_sharded(module.weight)):
                return quantize(module, *options)
            if is_fp8(dtensors.local_part(module.weight)):  # tied to one that is done
                return module
            stored = _quantized(dtensors.whole(module.weight), quantize, options)
            if not is_fp8(stored):
                return quantize(module, *options)
            with torch.no_grad():
                weights.replace(module, "weight", dtensors.shard_like(stored, module.weight))
            return module

        token = _walking.set(True)
        try:
            out = upstream(model, quantize_whole, filter_fn, *args, **kwargs)
        finally:
            _walking.reset(token)
        offloaded.store(model, [each for each in targets.find(model) if is_fp8(each.matrix)])
        return out

    return [Edit(quant_api, "_replace_with_custom_fn_if_matches_filter", walk)]


def _is_offloaded(model: nn.Module) -> bool:
    return bool(offloading.groups(model)) or any(map(offloading.accelerate_hooks, model.modules()))


def _gives_fp8(module: nn.Module, quantize: Any, options: Any) -> bool:
    return isinstance(module, nn.Linear) and is_fp8(_quantized(torch.empty_like(module.weight), quantize, options))


def _quantized(weight: torch.Tensor, quantize: Any, options: Any) -> Any:
    stand_in = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    stand_in.weight = nn.Parameter(weight, requires_grad=False)
    return getattr(quantize(stand_in, *options), "weight", None)


PATCH = Patch(
    name="torchao-sharded-weights",
    module="torchao",
    errors=[
        "'Float8Tensor' object has no attribute '_local_tensor'",
        "'AffineQuantizedTensor' object has no attribute '_local_tensor'",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
