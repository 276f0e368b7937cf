"""Where each token goes in a mixture of experts, and the sum that brings its routes back together."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8bridge.kernels import devices, miniatures, ops, proofs, self_tests
from fp8bridge.kernels.scaling import FLOAT_DTYPES


class Routes(NamedTuple):
    """The pairs of a token and one of its experts, sorted by expert."""

    experts: Tensor  # of each route
    tokens: Tensor  # of each route
    places: Tensor  # a row for each token, with the indices of its routes
    ends: Tensor  # the index after each expert's last route

    @classmethod
    def of(cls, chosen: Tensor, count: int) -> "Routes":
        """`chosen` has a row of experts for each token. Routes to an index past `count` come last."""
        experts, order = chosen.reshape(-1).sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=experts.device), right=True, out_int32=True)
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))
        return cls(experts, order // chosen.shape[-1], places.view(chosen.shape), ends)


def has_kernels(x: Tensor) -> bool:
    """It decides what autograd saves, so it must not depend on a dispatch mode, which a recomputation may lack."""
    return not torch.compiler.is_compiling() and type(x) is Tensor and devices.tier(x.device) == "gpu"


def _is_fused(x: Tensor, weights: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether a GPU kernel makes the sum of those routes."""
    if devices.tier(x.device) != "gpu" or not (ops.is_plain_eager(x, weights) and x.numel()):
        return False
    form = x.dtype, None if weights is None else weights.dtype, dtype
    is_float, width = {*form} <= {*FLOAT_DTYPES, None}, miniatures.size(x.shape[1], miniatures.COLUMNS)
    return is_float and proofs.passes_self_test("combine", self_tests.combine, x.device, *form, width)


def combine(x: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """For each token, the sum of its rows of `x`, each times its weight."""
    if _is_fused(x, weights, dtype):
        out: Tensor = ops.kernels_of("gpu").routes.combine(x, places, weights, dtype)
        return out
    return in_torch(x, places, weights, dtype)


def combine_backward(grad: Tensor, x: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and the weights."""
    if ops.is_plain_eager(grad) and not torch.is_grad_enabled() and _is_fused(x, weights, grad.dtype):
        grads: tuple[Tensor, Tensor] = ops.kernels_of("gpu").routes.combine_backward(grad, x, places, weights)
        return grads
    by_token = (grad.unsqueeze(1) * weights.unsqueeze(2)).flatten(0, 1).to(x.dtype)
    grad_weights = (grad.unsqueeze(1) * x[places]).sum(2).to(weights.dtype)
    return torch.empty_like(x).index_copy(0, places.flatten(), by_token), grad_weights


def in_torch(x: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`combine`, in ops that autograd can follow."""
    by_token = x.index_select(0, places.flatten()).view(*places.shape, x.shape[1])
    return (by_token if weights is None else by_token * weights.unsqueeze(-1)).sum(1).to(dtype)
