"""The linear of training: float weights, and all three matmuls in FP8."""

from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.errors import Error
from fp8bridge.kernels.formats import Cast, Scaled
from fp8bridge.kernels.reference import float_matmul
from fp8bridge.scaled.activations import as_tokens, shaped_like
from fp8bridge.scaled.recipes import Product, TrainingRecipe


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: TrainingRecipe, keep_weight: bool) -> Tensor:
    """`keep_weight` holds the weight's FP8 copy until the backward, which otherwise casts it again."""
    if x.shape[-1] != weight.shape[1]:  # checked here, because padding could make the two agree
        raise Error(f"An input of width {x.shape[-1]} reached a layer that takes {weight.shape[1]}. Make them agree.")
    tokens = as_tokens(x)
    for_input = torch.is_grad_enabled() and tokens.requires_grad
    for_weight = torch.is_grad_enabled() and weight.requires_grad
    keep = for_input and keep_weight
    return shaped_like(_Linear.apply(tokens, weight, bias, recipe, keep, for_weight), x)  # type: ignore[no-untyped-call]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: TrainingRecipe, keep: bool, for_weight: bool
    ) -> Tensor:
        x8, x8_t = kernels.operands(x, recipe.output.a, recipe.weight_gradient.b if for_weight else None)
        weight8, weight8_t = kernels.operands(weight, recipe.output.b, recipe.input_gradient.b if keep else None)
        ctx.recipe, ctx.bias_dtype = recipe, None if bias is None else bias.dtype
        float_x = x if for_weight and x8_t is None else None
        ctx.save_for_backward(weight, float_x, *_parts(x8_t), *_parts(weight8_t))
        return _multiply(recipe.output, x8, weight8, x, weight, bias, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise Error("A layer that trains in FP8 has no second derivative (create_graph=True). Pass it in skip=.")
        weight, x, x_codes, x_scale, weight_codes, weight_scale = ctx.saved_tensors
        _, to_input, to_weight = ctx.recipe
        for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad8, grad8_t = kernels.operands(grad, to_input.a if for_input else None, to_weight.a if for_weight else None)
        grad_x = grad_weight = grad_bias = None
        if for_input:
            weight8_t = _whole(weight_codes, weight_scale, to_input.b) or kernels.operands(weight, None, to_input.b)[1]
            grad_x = _multiply(to_input, grad8, weight8_t, grad, weight.t(), None, grad.dtype)
        if for_weight:
            x8_t, x_t = _whole(x_codes, x_scale, to_weight.b), None if x is None else x.t()
            grad_weight = _multiply(to_weight, grad8_t, x8_t, grad.t(), x_t, None, weight.dtype)
        if for_bias:
            grad_bias = grad.sum(0, dtype=ctx.bias_dtype)
        return grad_x, grad_weight, grad_bias, None, None, None


def _multiply(
    product: Product,
    a8: Scaled | None,
    b8: Scaled | None,
    a: Tensor,
    b: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if a8 is not None and b8 is not None:
        return kernels.matmul(a8, b8, bias, dtype, product.fast_accumulation)
    assert b is not None
    return float_matmul(a, b.to(a.dtype), bias, dtype)


def _parts(matrix: Scaled | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if matrix is None else (matrix.codes, matrix.scale)


def _whole(codes: Tensor | None, scale: Tensor, cast: Cast) -> Scaled | None:
    return None if codes is None else Scaled(codes, scale, cast.block)
