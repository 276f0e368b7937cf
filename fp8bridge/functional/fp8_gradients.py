"""The gradient of a stored layer's input, multiplied in FP8 on the stored codes.

The backward sums over the outputs, so a scale must not change within a short run of them. A square block's does not.
A row's scale moves onto the gradient, because `grad @ (scale * codes)` is `(grad * scale) @ codes`. MXFP8's blocks are
turned, which moves only exponents, since its scales are powers of two.
"""

from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.errors import Error
from fp8bridge.kernels import casts, group_casts, grouped
from fp8bridge.kernels.scaling import MX, PER_ROW, PER_STRIP, WHOLE, Cast, Scaled, Stack, scales_as, spread
from fp8bridge.tensor import splits
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.splits import Split

_ROWS, _STRIPS = Cast(PER_ROW), Cast(PER_STRIP)


def of_linear(grad: Tensor, weight: Scaled, recipe: StorageRecipe, split: Split | None) -> Tensor:
    """The weight has a row for each output, and `split` is its own."""
    _refuse_second_derivative()
    split = split.t() if split and split.dim == 0 else None
    if recipe.is_mx:
        left = splits.quantize(grad, MX, split)
        right = splits.quantize(kernels.dequantize(weight, torch.bfloat16).t(), MX, split)
    elif weight.block[1] != WHOLE or recipe.weight.block[1] != WHOLE:
        left, right = splits.quantize(grad, _STRIPS, split), weight.t()
    else:
        outputs, inputs = weight.codes.shape
        factors = spread(scales_as(weight.scale, torch.float32), 0, weight.block[0], outputs).expand(outputs, 1)[:, 0]
        if split is None:
            left = casts.quantize_product(grad, factors, _ROWS)
        else:
            left = splits.quantize(grad.float() * factors, _ROWS, split)
        right = Scaled(weight.codes.t(), factors.new_ones((inputs, 1)), PER_ROW)
    return kernels.matmul(left, casts.aligned(right, 1), None, grad.dtype)


def of_experts(grad: Tensor, weights: Stack, ends: Tensor, recipe: StorageRecipe) -> Tensor:
    """Each expert has a row for each output."""
    _refuse_second_derivative()
    (count, outputs, inputs), factors = weights.codes.shape, None
    scale = scales_as(weights.scale, torch.float32)
    right: Any
    if recipe.is_mx:
        cast, floats = MX, group_casts.dequantize(weights._replace(scale=scale), torch.bfloat16)
        right = group_casts.stacks(floats, None, MX)[1]
    elif weights.block[1] != WHOLE or recipe.weight.block[1] != WHOLE:
        cast, right = _STRIPS, weights.t()
    else:
        cast, factors = _ROWS, spread(scale, 1, weights.block[0], outputs).expand(count, outputs, 1)[..., 0]
        right = Stack(weights.codes.mT, scale.new_ones((count, inputs, 1)), PER_ROW)
    if not grad.is_cpu:  # tensor cores read along the inner dimension
        right = right._replace(codes=right.codes.contiguous())
    left: Any = group_casts.operands(grad, cast, None, ends, factors=factors).rows
    return grouped.matmul(left, right, ends, grad.dtype)


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise Error("fp8_gradients=True gives no second derivative (create_graph=True). Prepare the model without it.")
