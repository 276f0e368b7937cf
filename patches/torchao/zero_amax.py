"""An all-zero row or token gets a scale of zero, and torchao divides by it."""

import sys
from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels.scaling import least_quotient
from fp8bridge.patches.ledger import Edit, Patch

_CALLERS = ("torchao.quantization.quantize_.workflows.float8.float8_tensor", "torchao.dtypes.affine_quantized_tensor")


def _callers() -> list[Any]:
    return [module for name in _CALLERS if hasattr(module := sys.modules.get(name), "_choose_scale_float8")]


def _has_defect() -> bool:
    zeros = torch.zeros(1, 2, device="cpu")
    return any(bool(module._choose_scale_float8(zeros, block_size=[1, 2]) == 0) for module in _callers())


def _edit(module: Any) -> Edit:
    upstream = module._choose_scale_float8

    def choose_scale(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return upstream(tensor, *args, **kwargs).clamp(min=least_quotient(tensor.dtype))

    return Edit(module, "_choose_scale_float8", choose_scale)


PATCH = Patch(
    name="torchao-zero-amax",
    module="torchao",
    errors=["No error: the output is NaN when a weight row or a token is all zeros"],
    has_defect=_has_defect,
    edits=lambda: [_edit(module) for module in _callers()],
)
