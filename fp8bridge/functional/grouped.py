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
from fp8bridge.functional import dequantizing
from fp8bridge.functional.activations import as_tokens
from fp8bridge.kernels import group_casts, grouped, observed
from fp8bridge.kernels.formats import PER_GROUP, PER_ROW, PER_STRIP, PER_TENSOR, Scaled, Stack
from fp8bridge.tensor import stacks, training_weight
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe, TrainingRecipe
from fp8bridge.tensor.wrappers import WRAPPERS, base_of, reads_fp8

Multiply = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of tokens, a stack with a row for each input, and `ends`."""


def takes(recipe: TrainingRecipe) -> bool:
    casts = [cast for product in recipe for cast in product[:2]]
    by_tokens = (recipe.output.a, recipe.input_gradient.a, *recipe.weight_gradient[:2])
    return all(casts) and all(cast and cast.block in (PER_TENSOR, PER_ROW, PER_STRIP, PER_GROUP) for cast in by_tokens)


def stored(x: Tensor, weight: Tensor, ends: Tensor, transposed: bool = True, stack: Any = None) -> Tensor:
    """For a weight that `stacks.of` makes a `stack` of. If `transposed`, it has a row for each input."""
    stack = stack or stacks.of(weight)
    x, stack, base = as_tokens(x), stack.t() if transposed else stack, base_of(weight)
    recipe = WRAPPERS[type(base)].recipe(base)
    observed.forget(stack.codes)
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        out: Tensor = _Frozen.apply(x, weight, ends, stack, recipe)  # type: ignore[no-untyped-call]
        return out
    return _multiply_stored(x, stack, ends, recipe)


def _multiply_stored(x: Tensor, stack: Stack, ends: Tensor, recipe: StorageRecipe) -> Tensor:
    left: Tensor | Scaled = x
    if recipe.activation is not None and recipe.input_scale is not None:
        left = kernels.quantize_with_scale(x, recipe.activation, recipe.input_scale)
    elif recipe.activation is not None:
        left = group_casts.rows(recipe.clipped(x), recipe.activation, ends)
    return grouped.matmul(left, stack, ends, x.dtype)


class _Frozen(torch.autograd.Function):
    """Gradients pass straight through the activation's rounding, and are not themselves rounded."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, stack: Stack, recipe: StorageRecipe) -> Tensor:
        ctx.save_for_backward(stack.codes, stack.scale, ends)
        ctx.block = stack.block
        return _multiply_stored(x, stack, ends, recipe)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[1]:
            raise Error(dequantizing.UNTRAINABLE)
        codes, scale, ends = ctx.saved_tensors
        turned = Stack(codes, scale, ctx.block).t()
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # for a second derivative
            return _Frozen.apply(grad, None, ends, turned, STORAGE["weight_only"]), None, None, None, None  # type: ignore[no-untyped-call]
        return grouped.matmul(grad, turned, ends, grad.dtype), None, None, None, None


def training(recipe: TrainingRecipe, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """The weight is float, and has a row for each input."""
    for_weight = torch.is_grad_enabled() and weight.requires_grad
    out: Tensor = _Training.apply(as_tokens(x), weight, ends.to(torch.int32), recipe, for_weight)  # type: ignore[no-untyped-call]
    return out


class _Training(torch.autograd.Function):
    """It keeps the input in FP8, and casts the weight again in the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, recipe: Any, for_weight: bool) -> Tensor:
        if isinstance(weight, training_weight.GatheredWeight):
            stack = Stack(*training_weight.unpack(weight)).t()
        else:
            stack = group_casts.stack(weight.transpose(1, 2), recipe.output.b)
        out = grouped.matmul(group_casts.rows(x, recipe.output.a, ends), stack, ends, x.dtype)
        kept = group_casts.columns(x, recipe.weight_gradient.b, ends)[:2] if for_weight else (None, None)
        ctx.save_for_backward(weight, ends, *kept)
        ctx.recipe = recipe
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise Error("Experts that train in FP8 have no second derivative (create_graph=True). Pass them in skip=.")
        weight, ends, x_codes, x_scale = ctx.saved_tensors
        _, to_input, to_weight = ctx.recipe
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            stack = _backward_stack(weight, ctx.recipe)
            grad_x = grouped.matmul(group_casts.rows(grad, to_input.a, ends), stack, ends, grad.dtype)
        if ctx.needs_input_grad[1]:
            grads = group_casts.columns(grad, to_weight.a, ends)
            x, padded = Scaled(x_codes, x_scale, grads.block), group_casts.padded_ends(ends)
            if weight.stride(2) == 1:  # laid out as the parameter is, which saves autograd a copy
                grad_weight = grouped.outer(x, grads, padded, weight.dtype)
            else:
                grad_weight = grouped.outer(grads, x, padded, weight.dtype).transpose(1, 2)
        return grad_x, grad_weight, None, None, None


def _backward_stack(weight: Tensor, recipe: Any) -> Stack:
    if not isinstance(weight, training_weight.GatheredWeight):
        return group_casts.stack(weight, recipe.input_gradient.b)
    if recipe.casts_weight_once:
        return Stack(*training_weight.unpack(weight))
    return group_casts.stack(training_weight.dequantized(weight), recipe.input_gradient.b)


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
