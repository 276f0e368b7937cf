"""What the rest of the library asks about a kind of weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from fp8bridge.tensor.wrappers import repack, unpack


class Kind(ABC):
    name: str
    products: Mapping[Any, Callable[..., Any]]  # the torch functions that a stored weight catches, and what runs then
    shardable_dims: tuple[int, ...] = (0, 1)
    kernel: str | None = None  # for the report, where the product is no matmul of ours
    is_linear = False
    is_stack = False  # of experts
    is_transposed = False  # it has a row for each input
    is_default = False  # converted without being named in include=

    @property
    def takes_recipe(self) -> bool:
        """The others do not train in FP8, and are stored with a scale per row, beside a float input."""
        return self.is_linear or self.is_stack

    @abstractmethod
    def parameters(self, module: nn.Module) -> tuple[str, ...]:
        """The names of a module's own weights of this kind."""

    @abstractmethod
    def declared_shape(self, module: Any, parameter: str) -> tuple[int, ...]:
        """By the module's attributes, for a weight that FSDP1 has flattened."""

    def unsupported_reason(self, module: Any) -> str | None:
        return None

    def as_matrix(self, weight: Tensor) -> Tensor:
        """A view of the weight with a row for each output."""
        return weight.flatten(1)

    def from_matrix(self, stored: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The way back, for an FP8 matrix."""
        return repack(unpack(stored), stored, shape=shape)

    def matrix_dim(self, dim: int) -> int:
        """The dimension of the matrix that one of the weight's runs along."""
        return min(dim, 1)
