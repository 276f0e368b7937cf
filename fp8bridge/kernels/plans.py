"""Kernel calls that are checked and worked out once. On a small layer, doing that anew would cost more than the kernel.

A plan is filed under the shapes, strides, dtypes and devices of its operands, and holds no tensor. So no write, move
or gather can outdate it.
"""

from typing import Any, TypeVar

from torch import Tensor

from fp8bridge.kernels.scaling import Scaled

_Plan = TypeVar("_Plan")
_MOST = 8192  # each new token count adds some

KNOWN: dict[tuple[Any, ...], Any] = {}


def remember(key: tuple[Any, ...], plan: _Plan) -> _Plan:
    if len(KNOWN) >= _MOST:
        KNOWN.clear()
    KNOWN[key] = plan
    return plan


def layout(operand: Tensor | Scaled | None) -> tuple[Any, ...] | None:
    if type(operand) is not Scaled:
        return None if operand is None else (operand.shape, operand.stride(), operand.dtype, operand.device)  # type: ignore[union-attr]
    x, scale, block = operand
    return x.shape, x.stride(), x.dtype, x.device, scale.shape, scale.stride(), scale.dtype, scale.device, block
