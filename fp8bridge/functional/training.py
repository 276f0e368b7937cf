"""The linear of training: float weights, and all three matmuls in FP8."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge._torch.dtensor import arrived
from fp8bridge.errors import Error
from fp8bridge.functional import transforms, weight_only
from fp8bridge.functional.activations import as_tokens, parts, shaped_like
from fp8bridge.kernels import cast_cache, casts, devices, proofs
from fp8bridge.kernels.ops import PLAIN
from fp8bridge.kernels.reference import float_matmul
from fp8bridge.kernels.scaling import ALIGNMENT, PER_TENSOR, Cast, Scaled
from fp8bridge.tensor import dither, splits, training_weight
from fp8bridge.tensor.recipes import TrainingRecipe
from fp8bridge.tensor.splits import Split
from fp8bridge.tensor.wrappers import dequantized, is_fp8

_TOKENS_PER_OUTPUT = 4  # from which a transformer block's inputs save more than its weights' copies take


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: TrainingRecipe,
    keep_weight: bool,
    split: Split | None,
    dithered: Cast | None = None,
) -> Tensor:
    """`keep_weight` allows the weight's FP8 copy to be held until the backward, which otherwise casts it again.

    With a `split`, the weight is one rank's part of a larger one, and the input and the result match that part.
    The forward dithers the weight if it has a cast for that. The backward takes the nearest codes in any case.
    """
    if x.shape[-1] != weight.shape[1]:  # checked here, because padding could make the two agree
        raise Error(f"An input of width {x.shape[-1]} reached a layer that takes {weight.shape[1]}. Make them agree.")
    tokens = as_tokens(x)
    if transforms.are_active():
        multiply = functools.partial(linear, recipe=recipe, keep_weight=False, split=split, dithered=dithered)
        return shaped_like(transforms.product(multiply, tokens, weight, bias, is_linear=True), x)
    if recipe.is_weight_only:
        rounding = recipe.output.b, dithered, split
        return shaped_like(weight_only.RoundedLinear.apply(_floats(tokens), weight, bias, rounding), x)  # type: ignore[no-untyped-call]
    for_input = torch.is_grad_enabled() and tokens.requires_grad
    for_weight = torch.is_grad_enabled() and weight.requires_grad
    keep = for_input and keep_weight and dithered is None and _has_room(tokens, weight, split)
    how = recipe, split, dithered
    out = _TrainingLinear.apply(tokens, weight, bias, how, keep, for_weight)  # type: ignore[no-untyped-call]
    return shaped_like(out, x)


def _has_room(tokens: Tensor, weight: Tensor, split: Split | None) -> bool:
    """Returns whether a copy of the weight's codes leaves the step with no more memory than it takes in floats.

    Holding the input in FP8 saves a byte for each of its values, but less where other layers or attention hold it too.
    """
    if tokens.dtype != weight.dtype or devices.tier(tokens.device) == "cpu":
        return True  # autocast would hold a copy of twice the size, and a CPU is short of time rather than memory
    outputs = split.size if split and split.dim == 0 else len(weight)  # so that all ranks decide alike
    return not torch.compiler.is_compiling() and weight.requires_grad and len(tokens) >= _TOKENS_PER_OUTPUT * outputs


class _TrainingLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: Any, keep: bool, for_weight: bool
    ) -> Tensor:
        recipe, split, dithered = ctx.how = how
        x, x_split = _floats(x), split if split and split.dim == 1 else None
        wanted = recipe.input_cast(dithered), recipe.weight_gradient.b if for_weight else None
        if x_split is None:
            x8, x8_t = cast_cache.shared(x, wanted, lambda: kernels.operands(x, *wanted))
        else:  # the ranks exchange amaxes, so each must cast every time
            x8, x8_t = splits.operands(x, *wanted, x_split)
        amax = None if keep or dithered or not ctx.needs_input_grad[0] else _amax_for_both(weight, recipe, split)
        weight8: Scaled | None
        if amax is not None:
            weight8, weight8_t = kernels.encode(weight, amax, recipe.output.b, ALIGNMENT), None
        elif dithered is None:
            weight8, weight8_t = _weight_operands(weight, recipe, split, True, keep)
        else:
            weight8, weight8_t = _aligned(dither.quantize(_floats(weight), dithered, split)), None
        ctx.blocks = [matrix and matrix.block for matrix in (x8_t, weight8_t)]
        ctx.bias_dtype, ctx.is_fp8_product = None if bias is None else bias.dtype, True
        ctx.refuses_fallback = proofs.refuses_fallback()
        float_x = x if for_weight and x8_t is None else None
        ctx.save_for_backward(weight, float_x, amax, *parts(x8_t), *parts(weight8_t))
        if x8 is not None and weight8 is not None:
            return kernels.matmul(x8, weight8, bias, x.dtype, recipe.output.fast_accumulation)
        return float_matmul(x, weight.to(x.dtype), bias, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        transforms.refuse_second_derivative()
        weight, x, amax, x_codes, x_scale, weight_codes, weight_scale = ctx.saved_tensors
        recipe, split, _ = ctx.how
        _, to_input, to_weight = recipe
        for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad, grad_split = _floats(grad), split.t() if split and split.dim == 0 else None
        wanted = (to_input.a if for_input else None, to_weight.a if for_weight else None)
        grad8, grad8_t = splits.operands(grad, *wanted, grad_split)
        grad_x = grad_weight = grad_bias = None
        if for_input:
            kept = None if weight_codes is None else Scaled(weight_codes, weight_scale, ctx.blocks[1])
            if amax is not None:
                kept = kernels.encode(weight.t(), amax, to_input.b, ALIGNMENT)
            weight8_t = kept or _weight_operands(weight, recipe, split, False, True)[1]
            if grad8 is not None and weight8_t is not None:
                grad_x = kernels.matmul(grad8, weight8_t, None, grad.dtype, to_input.fast_accumulation)
            else:
                grad_x = float_matmul(grad, weight.t().to(grad.dtype), None, grad.dtype)
        if for_weight and grad8_t is not None and x_codes is not None:
            x8_t = Scaled(x_codes, x_scale, ctx.blocks[0])
            grad_weight = kernels.matmul(grad8_t, x8_t, None, weight.dtype, to_weight.fast_accumulation)
        elif for_weight:
            grad_weight = float_matmul(grad.t(), x.t().to(grad.dtype), None, weight.dtype)
        if for_bias:
            grad_bias = grad.sum(0, dtype=ctx.bias_dtype)
        return grad_x, grad_weight, grad_bias, None, None, None


def _amax_for_both(weight: Tensor, recipe: TrainingRecipe, split: Split | None) -> Tensor | None:
    """Returns the weight's amax where one serves the forward and the backward, which then need not read it twice."""
    cast = recipe.output.b
    if not (
        cast and cast.block == PER_TENSOR and cast == recipe.input_gradient.b and casts.reads_directly(weight, cast)
    ):
        return None
    values = weight if weight.numel() else weight.new_zeros(1, 1)
    amax: Tensor = torch.linalg.vector_norm(values, math.inf, keepdim=True, dtype=torch.float32)
    if split is not None:
        split.peers.maximum_of_bits(amax.view(torch.int32))
    return amax


def _weight_operands(
    weight: Tensor, recipe: TrainingRecipe, split: Split | None, plain: bool, transposed: bool
) -> tuple[Scaled | None, Scaled | None]:
    backward = recipe.input_gradient.b if transposed else None
    if not isinstance(weight, training_weight.GatheredWeight):
        return splits.operands(_floats(weight), recipe.output.b if plain else None, backward, split)
    matrix, turned = training_weight.unpack(weight), None
    if transposed and recipe.casts_weight_once:
        turned = _aligned(matrix.t())
    elif transposed:
        turned = splits.operands(kernels.Deferred(matrix, weight.dtype), None, backward, split)[1]
    return _aligned(matrix) if plain else None, turned


def _aligned(matrix: Scaled) -> Scaled:
    return casts.aligned(matrix, splits.alignment(matrix.block))


def _floats(x: Tensor) -> Tensor:
    """torchao's parallel styles send operands in FP8. Cast again, they get the same codes."""
    return x if type(x) in PLAIN else dequantized(x) if is_fp8(x) else arrived(x)
