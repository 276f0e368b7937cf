"""diffusers' `model.dequantize()` does not know stored FP8 weights."""

from typing import Any

from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.patches.transformers import dequantize


def _forget_quantizer(model: Any) -> None:
    for name in ("hf_quantizer", "quantization_method"):
        vars(model).pop(name, None)


def _edits() -> list[Edit]:
    from diffusers.models.modeling_utils import ModelMixin

    return dequantize.edits_for(ModelMixin, _forget_quantizer)


PATCH = Patch(
    name="diffusers-dequantize",
    module="diffusers.models.modeling_utils",
    errors=dequantize.PATCH.errors,
    report_url=None,
    has_defect=lambda: True,  # it knows nothing of fp8bridge's weights
    edits=_edits,
)
