"""The products of training in which only the weight is rounded, so that the forward is that of a stored weight.

Gradients pass straight through the rounding. The backward casts the weight again, and so no copy of it is held.
"""

from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.functional import transforms
from fp8bridge.kernels import group_casts, grouped, panels, proofs
from fp8bridge.kernels.reference import float_matmul
from fp8bridge.kernels.scaling import Cast, Scaled, Stack
from fp8bridge.tensor import dither, splits
from fp8bridge.tensor.splits import Split


def _matrix(weight: Tensor, cast: Cast, dithered: Cast | None, split: Split | None) -> Scaled:
    return splits.quantize(weight, cast, split) if dithered is None else dither.quantize(weight, dithered, split)


def _stack(weight: Tensor, cast: Cast, dithered: Cast | None) -> Stack:
    stack = dither.quantize_stack(weight.mT, dithered) if dithered else group_casts.stacks(weight.mT, cast, None)[0]
    assert stack is not None
    return stack


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: Any) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.how, ctx.bias_dtype = how, None if bias is None else bias.dtype
        ctx.is_fp8_product, ctx.refuses_fallback = True, proofs.refuses_fallback()
        return kernels.matmul(x, _matrix(weight, *how), bias, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        transforms.refuse_second_derivative()
        (x, weight), (for_input, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
        grad_x = panels.matmul(grad, _matrix(weight, *ctx.how).t(), None, grad.dtype) if for_input else None
        grad_weight = float_matmul(grad.t(), x.t(), None, weight.dtype) if for_weight else None
        return grad_x, grad_weight, grad.sum(0, dtype=ctx.bias_dtype) if for_bias else None, None


class RoundedExperts(torch.autograd.Function):
    """Takes tokens that are sorted by expert, and a stack with a row for each input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, how: Any) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, ends)
        ctx.how, ctx.is_fp8_product, ctx.refuses_fallback = how, True, proofs.refuses_fallback()
        return grouped.matmul(x, _stack(weight, *how), ends, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        transforms.refuse_second_derivative()
        (x, weight, ends), (for_input, for_weight) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        grad_x = grouped.matmul(grad, _stack(weight, *ctx.how).t(), ends, grad.dtype) if for_input else None
        grad_weight = grouped.float_outer(grad, x, ends).mT.to(weight.dtype) if for_weight else None
        return grad_x, grad_weight, None, None
