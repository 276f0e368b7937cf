"""The tensor classes that hold an FP8 weight, as the op table sees them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.kernels.formats import Cast, Scaled
from fp8bridge.scaled.splits import Split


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
    def reshape(self, tensor: Any, shape: Sequence[int]) -> Tensor:
        """The same matrix, posing as another shape."""

    @abstractmethod
    def round_input(self, x: Tensor, tensor: Any, split: Split | None) -> Tensor | Scaled:
        """The input as the weight's recipe multiplies it."""

    @abstractmethod
    def weight_cast(self, matrix: Scaled) -> Cast:
        """How new values are quantized into a matrix."""

    def multiply(self, x: Tensor, tensor: Any, transposed: bool, bias: Tensor | None, split: Split | None) -> Tensor:
        """`x @ tensor.T + bias`, or `x @ tensor + bias` if `transposed`."""
        matrix, left = self.unpack(tensor), self.round_input(x, tensor, split)
        return kernels.matmul(left, matrix.t() if transposed else matrix, bias, x.dtype, self.sums_fast(tensor))

    def dequantize(self, matrix: Scaled, dtype: torch.dtype) -> Tensor:
        return kernels.dequantize(matrix, dtype)

    def sums_fast(self, tensor: Any) -> bool:
        return True


WRAPPERS: dict[type, Wrapper] = {}


def is_fp8(value: object) -> bool:
    return type(value) in WRAPPERS and WRAPPERS[type(value)].holds(value)


def unpack(tensor: Tensor) -> Scaled:
    return WRAPPERS[type(tensor)].unpack(tensor)


def repack(matrix: Scaled, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return WRAPPERS[type(like)].pack(matrix, like, dtype or like.dtype)


def dequantized(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return WRAPPERS[type(tensor)].dequantize(unpack(tensor), dtype or tensor.dtype).reshape(tensor.shape)
