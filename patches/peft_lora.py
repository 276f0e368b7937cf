"""PEFT gives a torchao weight a LoRA layer that refuses FP8, or cannot merge it. Its ordinary layer does both."""

from typing import Any

from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8


def _has_defect() -> bool:
    from peft.tuners.lora import model

    return hasattr(model, "dispatch_torchao")


def _edits() -> list[Edit]:
    from peft.tuners.lora import model

    upstream = model.dispatch_torchao

    def dispatch_torchao(target: Any, *args: Any, **kwargs: Any) -> Any:
        base = target.get_base_layer() if hasattr(target, "get_base_layer") else target
        return None if is_fp8(getattr(base, "weight", None)) else upstream(target, *args, **kwargs)

    return [Edit(model, "dispatch_torchao", dispatch_torchao)]


PATCH = Patch(
    name="peft-lora",
    module="peft",
    errors=[
        "TorchaoLoraLinear.__init__() missing 1 required keyword-only argument: 'get_apply_tensor_subclass'",
        "TorchaoLoraLinear was instantiated without `get_apply_tensor_subclass`",
        "TorchaoLoraLinear only supports int8 weights for now",
    ],
    report_url=None,
    has_defect=_has_defect,
    edits=_edits,
)
