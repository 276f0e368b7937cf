"""`model.dequantize()` does not know stored FP8 weights."""

import functools
from collections.abc import Callable
from typing import Any

from fp8bridge.formats import conversions
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.patches.transformers.saving import has_stored_weights
from fp8bridge.planning.dequantizing import dequantize


def edits_for(owner: Any, forget_quantizer: Callable[[Any], None]) -> list[Edit]:
    upstream = owner.dequantize

    @functools.wraps(upstream)
    def to_floats(model: Any, dtype: Any = None) -> Any:
        if not has_stored_weights(model):
            return upstream(model, *([] if dtype is None else [dtype]))
        dequantize(model, dtype)
        forget_quantizer(model)
        return model

    return [Edit(owner, "dequantize", to_floats)]


def _forget_quantizer(model: Any) -> None:
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
        used = getattr(model, conversions.USED, None)  # so that it is saved under the names that its file had
        quantizer.remove_quantization_config(model)
        vars(model)[conversions.USED] = used


def _edits() -> list[Edit]:
    from transformers.modeling_utils import PreTrainedModel

    return edits_for(PreTrainedModel, _forget_quantizer)


PATCH = Patch(
    name="transformers-dequantize",
    module="transformers.modeling_utils",
    errors=["You need to first quantize your model in order to dequantize it", "has no implementation of `dequantize`"],
    report_url=None,
    has_defect=lambda: True,  # it knows nothing of fp8bridge's weights
    edits=_edits,
)
