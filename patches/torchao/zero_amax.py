"""An all-zero row or token gets a scale of zero, and torchao divides by it."""

from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels.formats import least_quotient
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from torchao.quantization.quantize_.workflows.float8 import float8_tensor

    return bool(float8_tensor._choose_scale_float8(torch.zeros(1, 1, device="cpu"), block_size=[1, 1]) == 0)


def _edits() -> list[Edit]:
    from torchao.quantization.quantize_.workflows.float8 import float8_tensor

    upstream = float8_tensor._choose_scale_float8

    def choose_scale(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return upstream(tensor, *args, **kwargs).clamp(min=least_quotient(tensor.dtype))

    return [Edit(float8_tensor, "_choose_scale_float8", choose_scale)]


PATCH = Patch(
    name="torchao-zero-amax",
    package="torchao",
    error="No error: the output is NaN when a weight row or a token is all zeros",
    report_url=None,
    has_defect=_has_defect,
    edits=_edits,
)
