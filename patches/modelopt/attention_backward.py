"""`FP8SDPA` exists to give ONNX export a symbolic, and has no backward. Anywhere else it is plain attention."""

import sys
from typing import Any

import torch

from fp8bridge.patches.ledger import Edit, Patch


def _plugin() -> Any:
    plugins = (module for name, module in list(sys.modules.items()) if name.startswith("modelopt.torch.quantization."))
    return next((module for module in plugins if "original_scaled_dot_product_attention" in vars(module)), None)


def _has_defect() -> bool:
    return _plugin() is not None and _plugin().FP8SDPA.backward is torch.autograd.Function.backward


def _edits() -> list[Edit]:
    function, attention = _plugin().FP8SDPA, _plugin().original_scaled_dot_product_attention
    upstream = function.apply

    def plain(*args: Any) -> Any:
        options = zip(("attn_mask", "dropout_p", "is_causal", "scale"), args[3:], strict=False)
        return attention(*args[:3], **dict(options))

    class Apply:
        """Not a wrapper: the exporter finds the symbolic only if `apply` is the Function's own."""

        def __get__(self, instance: object, owner: type) -> Any:
            return upstream if torch.onnx.is_in_onnx_export() else plain

    return [Edit(function, "apply", Apply())]


PATCH = Patch(
    name="modelopt-attention-backward",
    module="modelopt.torch.quantization",
    errors=["You must implement either the backward or vjp method for your custom autograd.Function"],
    has_defect=_has_defect,
    edits=_edits,
)
