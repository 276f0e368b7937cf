"""The products that decode a stored weight and leave the arithmetic to torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge._torch.pytree import tree_map
from fp8bridge.errors import Error
from fp8bridge.kernels import observed
from fp8bridge.kernels.protocol import DEQUANTIZING
from fp8bridge.kernels.reference import autocast_dtype
from fp8bridge.tensor import ops
from fp8bridge.tensor.wrappers import base_of, dequantized, reads_fp8, unpack

UNTRAINABLE = (
    "A weight stored in FP8 cannot be trained. Keep its requires_grad False and train an adapter, "
    "or prepare the float model with mode='train'."
)


def operand(value: Any) -> Any:
    """The values of an FP8 factor, with a note for the report that no kernel of ours took it."""
    if not reads_fp8(value):
        return value
    observed.note(unpack(base_of(value)).codes, DEQUANTIZING)
    return dequantized(value)


def einsum(*args: Any) -> Tensor:
    return torch.einsum(*tree_map(operand, args))


@ops.implements("bmm.default baddbmm.default")
def _batched(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*map(operand, args), **kwargs)


def with_frozen_weight(product: Callable[..., Tensor], autocasts: bool) -> Callable[..., Tensor]:
    """For a function of (input, weight, ...) whose op decodes the weight. So the graph saves FP8, not floats."""

    def run(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not reads_fp8(weight):
            return product(input, weight, *args, **kwargs)
        # An alias, because Module.to cannot swap a parameter that a graph still holds.
        frozen = weight.detach().to((autocasts and autocast_dtype(weight.device)) or weight.dtype)
        out = product(input, frozen, *args, **kwargs)
        return _RefusesGradient.apply(out, weight) if weight.requires_grad else out  # type: ignore[no-untyped-call]

    return run


class _RefusesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, weight: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise Error(UNTRAINABLE)
