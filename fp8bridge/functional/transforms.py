"""FP8 products under the transforms of `torch.func`, whose tensors no kernel can read."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge._torch import autograd
from fp8bridge.errors import Error
from fp8bridge.kernels import portable
from fp8bridge.tensor.recipes import StorageRecipe


def rounded_input(x: Tensor, recipe: StorageRecipe) -> Tensor:
    """Returns a stored layer's input as its recipe rounds it. Derivatives pass straight through the rounding."""
    if recipe.activation is None:
        return x
    values = x.detach()
    return portable.rounded(recipe.clipped(values), recipe.activation, x.shape[-1], recipe.input_scale) + (x - values)


def product(multiply: Callable[..., Tensor], *operands: Tensor | None, is_linear: bool = False) -> Tensor:
    """Returns `multiply(*operands)`, which gets plain tensors, and has the gradients that autograd gives it.

    A product that `is_linear` takes an input, a weight and a bias, and has a forward-mode derivative too.
    """
    kind = "linear" if is_linear else "experts"
    (out,) = _Opaque.apply(lambda *plain: (multiply(*plain),), kind, *operands)  # type: ignore[no-untyped-call]
    return out  # type: ignore[no-any-return]


class _Opaque(torch.autograd.Function):
    """Runs a function of tensors below all transforms. Under `vmap`, each sample gets a call, and so its own scales."""

    @staticmethod
    def forward(function: Callable[..., Any], kind: str, *operands: Any) -> Any:
        return function(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.function, ctx.kind, *operands = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any]:
        results = []
        for index in range(info.batch_size):
            sample = (each if dim is None else each.select(dim, index) for each, dim in zip(inputs, dims, strict=True))
            results.append(_Opaque.apply(*sample))  # type: ignore[no-untyped-call]
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative(ctx)
        needs = ctx.needs_input_grad[2:]
        gradients = functools.partial(_gradients, ctx.function, needs)
        found = iter(_Opaque.apply(gradients, "gradient", grads[0], *ctx.saved_tensors))  # type: ignore[no-untyped-call]
        return None, None, *(next(found) if is_needed else None for is_needed in needs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor]:
        _refuse_second_derivative(ctx)
        if ctx.kind != "linear":
            raise Error("Experts in FP8 have no forward-mode derivative. Use torch.func.vjp, or pass them in skip=.")
        (x, weight, bias), (of_x, of_weight, of_bias) = ctx.saved_tensors, tangents[2:]
        out = of_x @ weight.to(x.dtype).t() + x @ of_weight.to(x.dtype).t()
        return (out if bias is None else out + of_bias.to(out.dtype),)


def _gradients(function: Callable[..., Any], needs: tuple[bool, ...], grad: Tensor, *operands: Any) -> Any:
    """Runs the forward again, since what it saved for autograd is out of a transform's reach."""
    leaves: list[Any] = [
        each if each is None else each.detach().requires_grad_(n) for each, n in zip(operands, needs, strict=True)
    ]
    with torch.enable_grad():
        (out,) = function(*leaves)
    return torch.autograd.grad(out, [each for each, n in zip(leaves, needs, strict=True) if n], grad.to(out.dtype))


def _refuse_second_derivative(ctx: Any) -> None:
    if ctx.kind == "gradient":
        raise Error("Under torch.func, experts and layers that train in FP8 have no second derivative. Use skip=.")


def are_active() -> bool:
    return not torch.compiler.is_compiling() and autograd.in_transform()


def refuse_second_derivative() -> None:
    """A backward calls it, which runs with gradients only under `create_graph=True`."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise Error("A layer that trains in FP8 has no second derivative (create_graph=True). Pass it in skip=.")
