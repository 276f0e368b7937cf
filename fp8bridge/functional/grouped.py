"""The linear of stacked experts, stored or in training, and the torch functions that lead to it.

The tokens are sorted by expert, and `ends` has the index after each expert's last. Each group gets the result that an
FP8 linear layer would give it alone.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.errors import Error
from fp8bridge.functional import dequantizing, fp8_gradients, transforms, weight_only
from fp8bridge.functional.activations import as_tokens, parts
from fp8bridge.kernels import group_casts, grouped, observed, proofs, routes
from fp8bridge.kernels.routes import Routes
from fp8bridge.kernels.scaling import PER_ROW, Cast, Scaled, Stack
from fp8bridge.tensor import dither, stacks, training_weight
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe, TrainingRecipe
from fp8bridge.tensor.wrappers import WRAPPERS, base_of, reads_fp8

Multiply = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of tokens, a stack with a row for each input, and `ends`."""


def takes(recipe: TrainingRecipe) -> bool:
    casts = [cast for product in recipe for cast in product[:2]]
    by_tokens = (recipe.output.a, recipe.input_gradient.a, *recipe.weight_gradient[:2])
    return all(casts) and all(cast and cast.block in group_casts.TOKEN_BLOCKS for cast in by_tokens)


def stored(x: Tensor, weight: Tensor, ends: Tensor, transposed: bool = True, stack: Any = None) -> Tensor:
    """For a weight that `stacks.of` makes a `stack` of. If `transposed`, it has a row for each input."""
    if transforms.are_active():
        return transforms.product(lambda x, ends: stored(x, weight, ends, transposed), x, ends)
    stack = stack or stacks.of(weight)
    x, stack, base = as_tokens(x), stack.t() if transposed else stack, base_of(weight)
    recipe = WRAPPERS[type(base)].recipe(base)
    observed.forget(stack.codes)
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        out: Tensor = _Frozen.apply(x, weight, ends, stack, recipe)  # type: ignore[no-untyped-call]
        return out
    return _multiply_stored(x, stack, ends, recipe)


def _multiply_stored(x: Tensor, stack: Stack, ends: Tensor, recipe: StorageRecipe) -> Tensor:
    left: Any = x
    if recipe.activation is not None and recipe.input_scale is not None:
        left = kernels.quantize_with_scale(x, recipe.activation, recipe.input_scale)
    elif recipe.activation is not None:
        left = group_casts.operands(recipe.clipped(x), recipe.activation, None, ends).rows
    return grouped.matmul(left, stack, ends, x.dtype)


class _Frozen(torch.autograd.Function):
    """Gradients pass straight through the activation's rounding. They are rounded only if the recipe says so."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, stack: Stack, recipe: StorageRecipe) -> Tensor:
        ctx.save_for_backward(stack.codes, stack.scale, ends)
        ctx.block, ctx.recipe, ctx.refuses_fallback = stack.block, recipe, proofs.refuses_fallback()
        return _multiply_stored(x, stack, ends, recipe)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[1]:
            raise Error(dequantizing.UNTRAINABLE)
        codes, scale, ends = ctx.saved_tensors
        stack = Stack(codes, scale, ctx.block)
        if ctx.recipe.rounds_gradients:
            return fp8_gradients.of_experts(grad, stack, ends, ctx.recipe), None, None, None, None
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # for a second derivative
            return _Frozen.apply(grad, None, ends, stack.t(), STORAGE["weight_only"]), None, None, None, None  # type: ignore[no-untyped-call]
        return grouped.matmul(grad, stack.t(), ends, grad.dtype), None, None, None, None


def training(
    recipe: TrainingRecipe, x: Tensor, weight: Tensor, ends: Tensor, gather: Routes | None = None,
    keep_weight: bool = False, dithered: Cast | None = None,
) -> Tensor:  # fmt: skip
    """The weight is float, and has a row for each input. With `gather`, `x` has a row for each token, not each route.

    `keep_weight` holds the weight's FP8 copy until the backward, on a GPU, where one pass gives both copies.
    """
    x = as_tokens(x)
    if gather is not None and (transforms.are_active() or recipe.is_weight_only or not routes.has_kernels(x)):
        x, gather = x.index_select(0, gather.tokens), None
    if transforms.are_active():
        return transforms.product(functools.partial(training, recipe, dithered=dithered), x, weight, ends)
    if recipe.is_weight_only:
        return weight_only.RoundedExperts.apply(x, weight, ends, (recipe.output.b, dithered))  # type: ignore[no-untyped-call,no-any-return]
    for_input, for_weight = (torch.is_grad_enabled() and each.requires_grad for each in (x, weight))
    indices = (None, None) if gather is None else (gather.tokens, gather.places)
    options = recipe, for_weight, for_input and keep_weight and routes.has_kernels(x), dithered
    out: Tensor = _Training.apply(x, weight, ends.to(torch.int32), *indices, options)  # type: ignore[no-untyped-call]
    return out


class _Training(torch.autograd.Function):
    """It keeps the input in FP8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, tokens: Any, places: Any, options: Any) -> Tensor:
        recipe, for_weight, keep, dithered = options
        stack: Any
        if isinstance(weight, training_weight.GatheredWeight):
            stack, kept = Stack(*training_weight.unpack(weight)).t(), None
        elif dithered is not None:
            stack, kept = dither.quantize_stack(weight.mT, dithered), None
        else:
            stack, kept = group_casts.stacks(weight.mT, recipe.output.b, recipe.input_gradient.b if keep else None)
        cast: Any = group_casts.operands(
            x, recipe.input_cast(dithered), recipe.weight_gradient.b if for_weight else None, ends, tokens
        )
        ctx.save_for_backward(weight, ends, places, *parts(cast.columns), *parts(kept))
        ctx.recipe, ctx.is_fp8_product, ctx.refuses_fallback = recipe, True, proofs.refuses_fallback()
        return grouped.matmul(cast.rows, stack, ends, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        transforms.refuse_second_derivative()
        weight, ends, places, x_codes, x_scale, codes, scale = ctx.saved_tensors
        (_, to_input, to_weight), (for_input, for_weight) = ctx.recipe, ctx.needs_input_grad[:2]
        cast: Any = group_casts.operands(
            grad, to_input.a if for_input else None, to_weight.a if for_weight else None, ends
        )
        grad_x = grad_weight = None
        if for_input:
            stack = _backward_stack(weight, ctx.recipe) if codes is None else Stack(codes, scale, to_input.b.block)
            grad_x = grouped.matmul(cast.rows, stack, ends, grad.dtype)
            grad_x = grad_x if places is None else routes.combine(grad_x, places, None, grad.dtype)
        if for_weight:
            x = Scaled(x_codes, x_scale, cast.columns.block)
            how = cast.padded_ends, weight.dtype, to_weight.a.block == to_weight.b.block == PER_ROW
            if weight.stride(2) == 1:  # laid out as the parameter is, which saves autograd a copy
                grad_weight = grouped.outer(x, cast.columns, *how)
            else:
                grad_weight = grouped.outer(cast.columns, x, *how).mT
        return grad_x, grad_weight, None, None, None, None


def _backward_stack(weight: Tensor, recipe: Any) -> Any:
    if isinstance(weight, training_weight.GatheredWeight):
        if recipe.casts_weight_once:
            return Stack(*training_weight.unpack(weight))
        weight = training_weight.dequantized(weight)
    return group_casts.stacks(weight.mT, None, recipe.input_gradient.b)[1]


def combine(x: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """For each token, the weighted sum of its routes' results."""
    if transforms.are_active() or not routes.has_kernels(x):
        return routes.in_torch(x, places, weights, dtype)
    out: Tensor = _Combine.apply(x, places, weights, dtype)  # type: ignore[no-untyped-call]
    return out


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, places, weights)
        return routes.combine(x, places, weights, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weights = routes.combine_backward(grad, *ctx.saved_tensors)
        return grad_x, None, grad_weights, None


def run(multiply: Multiply, fits: Callable[[Tensor], bool], function: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """Runs one of `FUNCTIONS` through `multiply`, if it multiplies tokens by a stack that `fits`."""
    names = ("input", "mat2") if function in _BATCHED else ("mat_a", "mat_b", "offs", "bias", "out_dtype")
    given = dict(zip(names, args, strict=False)) | kwargs
    x, weight, ends = given.pop(names[0], None), given.pop(names[1], None), given.pop("offs", None)
    dtype = given.pop("out_dtype", None)
    if x is None or weight is None or reads_fp8(x) or any(each is not None for each in given.values()):
        return None
    if x.dim() != (3 if ends is None else 2) or weight.dim() != 3 or not fits(weight):
        return None
    if ends is not None:
        out = multiply(x, weight, ends)
    elif len(x) == len(weight):
        ends = torch.arange(1, len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
        out = multiply(x.flatten(0, 1), weight, ends).unflatten(0, x.shape[:2])
    else:
        return None
    return out if dtype is None else out.to(dtype)


def _with_stored(function: Any, *args: Any, **kwargs: Any) -> Any:
    out = run(stored, lambda weight: stacks.of(weight) is not None, function, *args, **kwargs)
    return function(*args, **kwargs) if out is None else out


_BATCHED = (torch.bmm, Tensor.bmm)
_GROUPED = (getattr(torch, "_grouped_mm", None), getattr(torch.nn.functional, "grouped_mm", None))
FUNCTIONS = (*_BATCHED, *filter(None, _GROUPED))
PRODUCTS = {function: functools.partial(_with_stored, function) for function in FUNCTIONS}
