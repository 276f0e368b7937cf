"""`model.dequantize()` does not know stored FP8 weights."""

import functools
import importlib
from typing import Any

from fp8bridge.formats import weight_conversions
from fp8bridge.integrations.save_pretrained import has_stored_weights
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning.conversion import dequantize


def _edits(owner: Any) -> list[Edit]:
    upstream = owner.dequantize

    @functools.wraps(upstream)
    def to_floats(model: Any, dtype: Any = None) -> Any:
        if not has_stored_weights(model, only_ours=True):
            return upstream(model, *([] if dtype is None else [dtype]))
        dequantize(model, dtype)
        weight_conversions.forget_quantizer(model)
        return model

    return [Edit(owner, "dequantize", to_floats)]


TRANSFORMERS = Patch(
    name="transformers-dequantize",
    module="transformers.modeling_utils",
    errors=["You need to first quantize your model in order to dequantize it", "has no implementation of `dequantize`"],
    edits=lambda: _edits(importlib.import_module("transformers.modeling_utils").PreTrainedModel),
)
DIFFUSERS = Patch(
    name="diffusers-dequantize",
    module="diffusers.models.modeling_utils",
    errors=TRANSFORMERS.errors,
    edits=lambda: _edits(importlib.import_module("diffusers.models.modeling_utils").ModelMixin),
)
