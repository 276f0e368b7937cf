"""PEFT gives a torchao weight an adapter layer that refuses FP8, or cannot merge it. Its ordinary layer does both."""

import sys
from typing import Any

from fp8bridge.parallel.dtensors import local_part
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8

_RESOLVE = "resolve_quantization_backend"


def _has_defect() -> bool:
    from peft.tuners.lora import model

    return hasattr(model, "dispatch_torchao")


def _plain_for_fp8(upstream: Any) -> Any:
    def choose(base_layer: Any, *args: Any, **kwargs: Any) -> Any:
        base = base_layer.get_base_layer() if hasattr(base_layer, "get_base_layer") else base_layer
        return None if is_fp8(local_part(getattr(base, "weight", None))) else upstream(base_layer, *args, **kwargs)

    return choose


def _edits() -> list[Edit]:
    from peft.tuners.lora import model

    # The other kinds of adapter ask this function, which each of their modules has imported by name.
    askers = [each for name, each in sys.modules.items() if name.startswith("peft.tuners.") and _RESOLVE in vars(each)]
    others = [Edit(each, _RESOLVE, _plain_for_fp8(vars(each)[_RESOLVE])) for each in askers]
    return [Edit(model, "dispatch_torchao", _plain_for_fp8(model.dispatch_torchao)), *others]


PATCH = Patch(
    name="peft-lora",
    module="peft",
    errors=[
        "TorchaoLoraLinear.__init__() missing 1 required keyword-only argument: 'get_apply_tensor_subclass'",
        "TorchaoLoraLinear was instantiated without `get_apply_tensor_subclass`",
        "torchao quantized layer detected but 'get_apply_tensor_subclass' was not provided",
        "TorchaoLoraLinear only supports int8 weights for now",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
