"""The tensor classes that hold an FP8 weight, as the op table sees them.

Such a tensor has the shape and strides that a float tensor would have in its place. Its codes lie as the
kernels want them, in a matrix whose elements, read row by row, are the tensor's. So a batch of matrices is held one
below the other, and a convolution's weight has a row for each output channel.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge._torch import autograd
from fp8bridge._torch.dispatch import shell
from fp8bridge._torch.exporters import is_exporting
from fp8bridge.kernels import cast_cache, choice, observed
from fp8bridge.kernels.reference import float_matmul
from fp8bridge.kernels.scaling import Scaled
from fp8bridge.tensor import geometry, splits
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.splits import Split

BASE = "_fp8bridge_base"  # an attribute of a view that is no matrix: the FP8 tensor that it reads and writes through


class Wrapper(ABC):
    """Takes one tensor class apart and puts it together again."""

    def holds(self, tensor: Any) -> bool:
        """Whether this instance is an FP8 matrix. A class may also serve other formats and ranks."""
        return True

    @abstractmethod
    def unpack(self, tensor: Any) -> Scaled: ...

    @abstractmethod
    def pack(self, matrix: Scaled, like: Any, dtype: torch.dtype) -> Tensor:
        """A tensor with the recipe of `like`, which poses as `dtype`."""

    @abstractmethod
    def recipe(self, tensor: Any) -> StorageRecipe:
        """How the whole weight was cast, of which this may be a part with finer blocks."""

    def reshape(self, tensor: Any, shape: Sequence[int]) -> Tensor | None:
        """The same matrix, posing as another shape. None if the class cannot."""
        return None

    def pack_stack(self, matrix: Scaled, like: Any, shape: Sequence[int]) -> Tensor:
        """Stacked experts with the recipe of `like`, which is a matrix."""
        return repack(matrix, like, shape=shape)

    def with_layout(self, tensor: Any, stride: Sequence[int], offset: int) -> Tensor:
        out: Tensor = shell(type(tensor), tensor.shape, stride, tensor.dtype, tensor.device)
        vars(out).update(vars(tensor) | {geometry.OFFSET: offset})
        return out

    def follow_write(self, tensor: Any, source: Tensor) -> None:
        """Gives a tensor the static input scale of the values that were written into it, or else none."""
        return None

    def for_float_inputs(self, tensor: Any) -> Scaled | None:
        """The matrix of a weight whose recipe leaves the input as it is. It opens a shorter way to the kernel."""
        return None

    def round_input(self, x: Tensor, tensor: Any, split: Split | None) -> Tensor | Scaled:
        """The input as the weight's recipe multiplies it."""
        recipe = self.recipe(tensor)
        if recipe.activation is None:
            return x
        if recipe.input_scale is not None:
            return kernels.quantize_with_scale(x, recipe.activation, recipe.input_scale)
        cast = recipe.activation
        if split is not None:
            return splits.quantize(recipe.clipped(x), cast, split)
        return cast_cache.shared(x, (cast, recipe.input_bound), lambda: kernels.quantize(recipe.clipped(x), cast))

    def multiply(self, x: Tensor, tensor: Any, transposed: bool, bias: Tensor | None, split: Split | None) -> Tensor:
        """`x @ tensor.T + bias`, or `x @ tensor + bias` if `transposed`."""
        left, weight = self.round_input(x, tensor, split), self.unpack(tensor)
        right = weight.t() if transposed else weight
        if is_exporting():  # in torch's own ops
            floats = self.dequantize(left, x.dtype) if isinstance(left, Scaled) else left
            return float_matmul(floats, self.dequantize(right, x.dtype), bias, x.dtype)
        name, run = choice.plan(left, right, bias, x.dtype, self.sums_fast(tensor))
        observed.note(weight.codes, name)
        return run(left, right, bias)

    def dequantize(self, matrix: Scaled, dtype: torch.dtype) -> Tensor:
        return kernels.dequantize(matrix, dtype)

    def sums_fast(self, tensor: Any) -> bool:
        return True


WRAPPERS: dict[type, Wrapper] = {}


def is_fp8(value: object) -> bool:
    """Whether `unpack` can take it apart."""
    return type(value) in WRAPPERS and WRAPPERS[type(value)].holds(value)


def is_view(value: object) -> bool:
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, BASE)


def reads_fp8(value: object) -> bool:
    return is_fp8(value) or is_view(value)


def base_of(tensor: Tensor) -> Tensor:
    base: Tensor = getattr(tensor, BASE, tensor)
    return base


def unpack(tensor: Tensor) -> Scaled:
    return WRAPPERS[type(tensor)].unpack(tensor)


def repack(
    matrix: Scaled, like: Tensor, dtype: torch.dtype | None = None, shape: Sequence[int] | None = None
) -> Tensor:
    """A contiguous tensor with the class and recipe of `like`, and by default the shape of the matrix."""
    wrapper = WRAPPERS[type(like)]
    out = wrapper.pack(matrix, like, dtype or like.dtype)
    if shape is None or tuple(shape) == out.shape:
        return out
    reshaped = wrapper.reshape(out, shape) if is_fp8(out) else None
    return out.reshape(shape) if reshaped is None else reshaped


def with_layout(tensor: Tensor, stride: Sequence[int], offset: Any = 0) -> Tensor:
    if type(tensor) not in WRAPPERS or (tensor.stride() == tuple(stride) and geometry.offset_of(tensor) == offset):
        return tensor
    return WRAPPERS[type(tensor)].with_layout(tensor, stride, offset)


def dequantized(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if not torch.compiler.is_compiling() and autograd.in_transform():
        with autograd.outside_transforms():  # a kernel cannot write to a transform's tensor
            return _dequantized(tensor, dtype)
    return _dequantized(tensor, dtype)


def _dequantized(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if is_view(tensor):
        base = base_of(tensor)
        if tensor.dtype != base.dtype:  # it reinterprets the bits
            return geometry.Memory(dequantized(base), base).window(tensor, tensor.dtype).to(dtype or tensor.dtype)
        return geometry.Memory(dequantized(base, dtype), base).window(tensor)
    return WRAPPERS[type(tensor)].dequantize(unpack(tensor), dtype or tensor.dtype).reshape(tensor.shape)


def as_floats(value: Any) -> Any:
    """The values of an FP8 tensor. Anything else is returned as it is."""
    return dequantized(value) if reads_fp8(value) else value
