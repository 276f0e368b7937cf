"""The linear of inference, and the torch functions that lead to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp8bridge._torch import autograd
from fp8bridge._torch.dispatch import LINEAR, any_autocast
from fp8bridge._torch.exporters import is_exporting
from fp8bridge.errors import Error
from fp8bridge.functional import dequantizing, fp8_gradients, transforms
from fp8bridge.functional.activations import as_tokens, shaped_like
from fp8bridge.kernels import choice, observed, panels, proofs
from fp8bridge.kernels.ops import is_plain_eager
from fp8bridge.kernels.plans import KNOWN, layout, remember
from fp8bridge.kernels.reference import autocast_dtype
from fp8bridge.kernels.scaling import Scaled, check_float
from fp8bridge.tensor import ops
from fp8bridge.tensor.splits import Split
from fp8bridge.tensor.wrappers import WRAPPERS, as_floats, is_fp8, reads_fp8, unpack


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False, split: Split | None = None
) -> Tensor:
    """`split` says how the weight is divided among ranks."""
    if transforms.are_active():
        return _transformed(input, weight, bias, transposed)
    if not transposed and (decoded := _decoding(input, weight, bias)) is not None:
        return decoded
    if reads_fp8(input) or not is_fp8(weight) or weight.shape != unpack(weight).codes.shape:
        x, right = as_floats(input), dequantizing.operand(weight)
        out: Tensor = x @ (right if transposed else right.t())
        return out if bias is None else out + bias
    if bias is not None and bias.shape != (weight.shape[transposed],):
        out = linear(input, weight, None, transposed, split)
        return out + bias.to(out.dtype)
    tokens = as_tokens(input)
    check_float(tokens.dtype)
    differentiated = torch.is_grad_enabled() and (
        tokens.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    if (differentiated or autograd.in_forward_mode()) and not is_exporting():  # a graph can hold no Python
        out = _FrozenLinear.apply(tokens, weight, bias, transposed, split)  # type: ignore[no-untyped-call]
    else:
        out = WRAPPERS[type(weight)].multiply(tokens, weight, transposed, bias, _of_input(split))
    return shaped_like(out, input)


def _transformed(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """Multiplies the same values in torch's own ops, which every transform of `torch.func` takes, to any order."""
    x, right = as_floats(x), dequantizing.operand(weight)
    if is_fp8(weight):
        x = transforms.rounded_input(x.to(autocast_dtype(x.device) or x.dtype), WRAPPERS[type(weight)].recipe(weight))
    out: Tensor = x @ (right if transposed else right.t())
    return out if bias is None else out + bias.to(out.dtype)


def _of_input(split: Split | None) -> Split | None:
    return split if split and split.dim == 1 else None


def _decoding(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The short way for a weight-only layer without gradients, where Python would cost more than the kernel."""
    if is_compiling() or type(x) is not Tensor or (wrapper := WRAPPERS.get(type(weight))) is None:
        return None
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return None
    matrix = wrapper.for_float_inputs(weight)
    if matrix is None or not (x.is_contiguous() and is_plain_eager(x, matrix[0], bias)):
        return None
    if any_autocast() or autograd.in_forward_mode():
        return None
    key = (x.shape, x.dtype, x.device, weight.shape, layout(matrix), layout(bias))
    if (plan := KNOWN.get(key)) is None:
        if x.dim() < 2 or weight.shape != matrix.codes.shape or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        plan = remember(key, choice.direct_plan(x, matrix, bias, x.dtype, False))
    observed.note(matrix[0], plan[0])
    out: Tensor = plan[1](x, matrix, bias)
    return out


class _FrozenLinear(torch.autograd.Function):
    """Gradients pass straight through the activation's rounding. They are rounded only if the recipe says so."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, split: Split | None
    ) -> Tensor:
        # Its parts, because Module.to cannot swap a parameter that a graph still holds.
        codes, scale, ctx.block = unpack(weight)
        ctx.save_for_backward(codes, scale)
        wrapper = WRAPPERS[type(weight)]
        ctx.transposed, ctx.split, ctx.recipe = transposed, split, wrapper.recipe(weight)
        ctx.is_fp8_product, ctx.refuses_fallback = True, proofs.refuses_fallback()
        return wrapper.multiply(x, weight, transposed, bias, _of_input(split))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
        if for_weight:
            raise Error(dequantizing.UNTRAINABLE)
        grad_x = None
        if for_input:
            codes, scale = ctx.saved_tensors
            weight = Scaled(codes, scale, ctx.block)
            weight = weight.t() if ctx.transposed else weight
            if ctx.recipe.rounds_gradients:
                grad_x = fp8_gradients.of_linear(grad, weight, ctx.recipe, ctx.split)
            else:
                grad_x = panels.matmul(grad, weight.t(), None, grad.dtype)
        return grad_x, None, grad.sum(0) if for_bias else None, None, None


def _matmul(input: Tensor, other: Tensor, out: Tensor | None = None) -> Tensor:
    product = linear(input, other, None, True)
    return product if out is None else out.resize_(product.shape).copy_(product)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1:
        return linear(mat1, mat2, input, True)
    product = linear(mat1, mat2, None, True) * alpha
    return product if beta == 0 else product + beta * input.to(product.dtype)


MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)
PRODUCTS: dict[Any, Callable[..., Tensor]] = dict.fromkeys(MATMULS, _matmul)
PRODUCTS |= {LINEAR: linear, torch.addmm: _addmm, Tensor.addmm: _addmm}
PRODUCTS |= {torch.einsum: dequantizing.einsum}


@ops.implements("mm.default addmm.default")
def _inside_a_function(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Reached from inside torch's own functions, as in `nn.MultiheadAttention`. torch records the gradient."""
    if autograd.in_backward() and not torch.is_grad_enabled():
        return NotImplemented  # a gradient does not get the activation's cast
    with torch.no_grad():
        return PRODUCTS[torch.mm if func is torch.ops.aten.mm.default else torch.addmm](*args, **kwargs)
