"""What a matmul kernel says about itself. `choice.KERNELS` lists them."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge.kernels.scaling import FAST_CODES, MATMUL_WIDTHS, Cast, Matmul, Scaled

DEQUANTIZING = "torch, on a dequantized weight"


class Operands(NamedTuple):
    """Of `a @ b.T`, as far as they decide its kernel."""

    device: torch.device
    a: Cast | None  # None if it is float
    b: Cast
    call: tuple[Any, Scaled, torch.dtype] | None = None  # a, b and the result's dtype, where the sizes are known
    dtype: torch.dtype = torch.bfloat16  # of the result


class Kernel(ABC):
    needs_self_test = True  # on a GPU, before it is trusted
    is_opaque = False  # to a compiler, whose graph then makes the choice as it runs, when the sizes are known

    @property
    @abstractmethod
    def name(self) -> str:
        """For the report."""

    @abstractmethod
    def refusal(self, operands: Operands) -> str | None:
        """Why it does not take them. None if it does."""

    @abstractmethod
    def multiply(self, a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
        """`a @ b.T + bias` for matrices, traceably unless `is_opaque`. `fast` lets tensor cores sum with fewer bits."""

    def plan(self, a: Any, b: Scaled, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Matmul | None:
        """A quicker call in eager mode, for plain operands that are laid out as these are."""
        return None


def refusal_of_blocks(operands: Operands) -> str | None:
    """A transposed weight has such scales, and so may one whose blocks a shard has cut."""
    if any(cast.block[1] not in MATMUL_WIDTHS for cast in (operands.a or operands.b, operands.b)):
        return "the scales change within 32 values of the inner dimension"
    return None


def refusal_of_codes(operands: Operands) -> str | None:
    return None if operands.b.dtype in FAST_CODES else "it takes only e4m3 and e5m2"
