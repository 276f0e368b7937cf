"""The weighted sum of each token's routes through the experts, and its backward, in one pass each.

`places` has a row for each token, with the rows of `x` that hold its routes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels.gpu.launch import launch

_WIDTH = 1024


@triton.jit(do_not_specialize=["routes"])
def _combine(x, places, weights, out, routes, columns, WIDTH: tl.constexpr):
    token, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for route in range(routes):
        row = tl.load(places + token * routes + route)
        values = tl.load(x + row * columns + c, mask=c < columns, other=0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + token * routes + route).to(tl.float32)
        total += values
    tl.store(out + token * columns + c, total, mask=c < columns)


@triton.jit(do_not_specialize=["routes"])
def _combine_backward(grad, x, places, weights, grad_x, grad_weights, routes, columns, WIDTH: tl.constexpr):
    """A program for each route. Those of one token run together, and share its gradient in the cache."""
    route = tl.program_id(0).to(tl.int64)
    row, weight = tl.load(places + route), tl.load(weights + route).to(tl.float32)
    total = tl.zeros((WIDTH,), tl.float32)
    for left in range(0, columns, WIDTH):
        c = left + tl.arange(0, WIDTH)
        values = tl.load(grad + route // routes * columns + c, mask=c < columns, other=0).to(tl.float32)
        tl.store(grad_x + row * columns + c, values * weight, mask=c < columns)
        total += values * tl.load(x + row * columns + c, mask=c < columns, other=0).to(tl.float32)
    tl.store(grad_weights + route, tl.sum(total, 0))


def combine(x: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    (tokens, routes), columns = places.shape, x.shape[1]
    out = x.new_empty((tokens, columns), dtype=dtype)
    tensors = (x.contiguous(), places, None if weights is None else weights.contiguous(), out)
    launch(_combine, (tokens, triton.cdiv(columns, _WIDTH)), tensors, routes, columns, WIDTH=_WIDTH)
    return out


def combine_backward(grad: Tensor, x: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    grad_x, grad_weights = x.new_empty(x.shape), weights.new_empty(weights.shape)
    tensors = (grad.contiguous(), x.contiguous(), places, weights.contiguous(), grad_x, grad_weights)
    launch(_combine_backward, (places.numel(),), tensors, places.shape[1], x.shape[1], WIDTH=_WIDTH)
    return grad_x, grad_weights
