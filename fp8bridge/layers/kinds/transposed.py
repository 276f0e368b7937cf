"""GPT-2's `Conv1D`: a linear layer whose weight has a row for each input."""

from typing import Any

from torch import Tensor, nn

from fp8bridge.functional import stored
from fp8bridge.layers.kinds.protocol import Kind
from fp8bridge.tensor.wrappers import repack, unpack


def is_conv1d(cls: type) -> bool:
    return any(base.__name__ == "Conv1D" and base.__module__.startswith("transformers.") for base in cls.__mro__)


class _TransposedLinear(Kind):
    name = "transposed linear"
    is_transposed = True
    products = stored.PRODUCTS
    is_linear = is_default = True

    def parameters(self, module: nn.Module) -> tuple[str, ...]:
        return ("weight",) if is_conv1d(type(module)) else ()

    def declared_shape(self, module: Any, parameter: str) -> tuple[int, ...]:
        return module.nx, module.nf

    def as_matrix(self, weight: Tensor) -> Tensor:
        return weight.t()

    def from_matrix(self, stored: Tensor, shape: tuple[int, ...]) -> Tensor:
        return repack(unpack(stored).t(), stored)

    def matrix_dim(self, dim: int) -> int:
        return 1 - dim


TRANSPOSED_LINEAR = _TransposedLinear()
