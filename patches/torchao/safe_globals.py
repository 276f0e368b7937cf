"""Older torchao leaves parts of its FP8 weights off the list of what `torch.load` may build."""

import functools
import sys
from typing import Any

import torch

from fp8bridge.patches.ledger import Edit, Patch

_PARTS = {
    "torchao.dtypes.affine_quantized_tensor": ("Float8AQTLayout", "Float8LayoutType"),
    "torchao.dtypes.floatx.float8_layout": ("Float8AQTTensorImpl", "Float8Layout"),
    "torchao.float8.inference": ("Float8MMConfig",),
    "torchao.quantization.quant_api": ("_input_activation_quant_func_fp8", "PerRow", "PerTensor"),
}


@functools.cache
def _parts() -> list[Any]:
    found = (getattr(sys.modules.get(module), name, None) for module, names in _PARTS.items() for name in names)
    return [part for part in found if part is not None]


def _missing() -> list[Any]:
    if "torchao.dtypes.affine_quantized_tensor" not in sys.modules:
        return []
    return [part for part in _parts() if part not in torch.serialization.get_safe_globals()]


def _edits() -> list[Edit]:
    unpickler: Any = torch._weights_only_unpickler
    upstream, missing = unpickler._get_user_allowed_globals, _missing()
    allowed = {f"{part.__module__}.{part.__name__}": part for part in missing}
    return [Edit(unpickler, "_get_user_allowed_globals", lambda: upstream() | allowed)]


PATCH = Patch(
    name="torchao-safe-globals",
    module="torchao",
    error="Weights only load failed",
    report_url=None,
    has_defect=lambda: bool(_missing()),
    edits=_edits,
)
