"""FP8 gradients against their definition, on any device."""

import itertools

import torch
from kernel_checks import uneven
from support import FP8_OUTPUT, ROUNDING, data, error

from fp8bridge.functional import grouped
from fp8bridge.kernels import reference
from fp8bridge.kernels.scaling import MX, PER_ROW, PER_STRIP, Cast
from fp8bridge.tensor import stacks
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE

RECIPES = ("tensorwise", "rowwise", "blockwise", "mxfp8")


def wanted(grad, weight, name):
    """The stored values, times a gradient that is rounded once."""

    def rounded(x, cast):
        return reference.dequantize(reference.quantize(x, cast), torch.float32)

    matrix = reference.quantize(weight, STORAGE[name].weight)
    if name in ("tensorwise", "rowwise"):
        return rounded(grad.float() * matrix.scale.t(), Cast(PER_ROW)) @ matrix.codes.float()
    return rounded(grad, MX if name == "mxfp8" else Cast(PER_STRIP)) @ reference.dequantize(matrix, torch.float32)


def linear_matches(device, name, dtype, fp8_sums=0.0):
    recipe, weight = STORAGE[name]._replace(fp8_gradients=True), uneven(200, 144, 0) / 64
    codes, scale, block = reference.quantize(weight, recipe.weight)
    stored = Fp8Tensor(reference.Scaled(codes.to(device), scale.to(device), block), recipe, dtype)
    x, grad = data(21, 144, dtype=dtype, device=device).requires_grad_(), data(21, 200, seed=1, dtype=dtype) / 1000
    torch.nn.functional.linear(x, stored).backward(grad.to(device))
    assert error(x.grad, wanted(grad, weight, name)) < ROUNDING[dtype] + fp8_sums
    assert 0.01 < error(x.grad, grad.float() @ weight) < FP8_OUTPUT


def experts_match(device, name, dtype, transposed, fp8_sums=0.0):
    recipe, edges = STORAGE[name]._replace(fp8_gradients=True), [0, 17, 17, 150]
    weights = torch.stack([uneven(256, 128, seed) / 64 for seed in range(3)])
    lying = (weights.mT.contiguous() if transposed else weights).to(device)
    stack = Fp8Tensor(stacks.quantize(lying, recipe.weight, transposed), recipe, dtype, lying.shape)
    x, grad = data(153, 128, dtype=dtype, device=device).requires_grad_(), data(153, 256, seed=1, dtype=dtype)
    grouped.stored(x, stack, torch.tensor(edges[1:], dtype=torch.int32, device=device), transposed).backward(
        grad.to(device)
    )
    want = torch.zeros(x.shape)
    for expert, (start, end) in zip(weights, itertools.pairwise(edges), strict=True):
        want[start:end] = wanted(grad[start:end], expert, name)
    assert error(x.grad, want) < ROUNDING[dtype] + fp8_sums
