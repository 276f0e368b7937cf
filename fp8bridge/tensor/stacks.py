"""Stacked experts as an FP8 tensor. Their matrices lie one below the other, and no block spans two."""

import math
from typing import Any

import torch
from torch import Tensor

from fp8bridge._torch.dispatch import without_torch_function
from fp8bridge.kernels.scaling import PER_GROUP, PER_TILE, WHOLE, Block, Cast, Scaled, Stack, block_count
from fp8bridge.tensor import blocks, geometry, rounding
from fp8bridge.tensor.dither import ForwardCast
from fp8bridge.tensor.wrappers import base_of, is_fp8, is_view, unpack


def is_stack(tensor: Any) -> bool:
    return is_fp8(tensor) and tensor.dim() == 3 and unpack(tensor).codes.shape[1] == tensor.shape[2]


def of(tensor: Tensor) -> Stack | None:
    """For a stack, or a view that transposes each of its matrices."""
    if is_view(tensor):
        base = base_of(tensor)
        if not is_stack(base) or tensor.dtype != base.dtype:
            return None
        shape, stride, offset = geometry.of(base)
        is_turned = geometry.of(tensor) == ((shape[0], shape[2], shape[1]), (stride[0], stride[2], stride[1]), offset)
        return _split(base).t() if is_turned else None
    with without_torch_function():  # or each look at its shape would be a call into Python
        return _split(tensor) if is_stack(tensor) else None


def _split(tensor: Tensor) -> Stack:
    matrix, (count, size, _) = unpack(tensor), tensor.shape
    height = math.gcd(matrix.block[0], size)
    codes, scale, (_, width) = blocks.refine(matrix, (height, matrix.block[1]))
    block = (WHOLE if height == size else height, width)
    return Stack(codes.view(count, size, codes.shape[1]), scale.view(count, size // height, scale.shape[1]), block)


def quantize(
    values: Tensor,
    cast: Cast,
    transposed: bool = False,
    dtype: torch.dtype | None = None,
    old: Stack | None = None,
    exact: Tensor | None = None,
    trained: ForwardCast | None = None,
) -> Scaled:
    """An expert at a time. If `transposed`, each has a row for each input, and `cast` is for its transpose.

    The rest is for `rounding.quantize`. A write passes `old` and `exact`, with a cast for the stack as it lies.
    """
    count, size, width = values.shape
    extents = cast.block[::-1] if transposed else cast.block
    height = math.gcd(extents[0], size)
    # The kernels read along the inputs, so that is how the bytes lie.
    codes = values.new_empty((width, count * size) if transposed else (count * size, width), dtype=cast.dtype)
    codes = codes.t() if transposed else codes
    scale = values.new_empty((count * size // height, block_count(width, extents[1])), dtype=cast.scale_dtype)
    for index in () if values.is_meta else range(count):
        own = trained and trained.of_expert(index)
        if transposed:
            expert = rounding.quantize(values[index].t(), cast, dtype, trained=own).t()
        else:
            before = None if old is None else blocks.in_blocks(old.matrix(index), cast.block)
            expert = rounding.quantize(
                values[index], cast, dtype, old=before, exact=None if exact is None else exact[index], trained=own
            )
        codes.unflatten(0, (count, size))[index] = expert.codes
        scale.unflatten(0, (count, -1))[index] = blocks.refine(expert, (height, extents[1])).scale
    return Scaled(codes, scale, (height, extents[1]))


def expert_block(tensor: Tensor, recipe: Block) -> Block:
    """The one that each of a stack's matrices was cast with, as it lies."""
    own = _split(tensor).block
    if recipe == PER_GROUP:
        return recipe if own[1] == recipe[1] else (recipe[1], recipe[0])
    return recipe if recipe == PER_TILE else own
