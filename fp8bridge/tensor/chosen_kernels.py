"""The kernel that each stored weight last ran on, for the report.

It is filed under the weight's codes, weakly. So no copy or pickle takes it along.
"""

import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fp8bridge.kernels import choice
from fp8bridge.kernels.formats import Scaled

CHOSEN: dict[int, choice.Kernel] = {}  # by id, because a weak dictionary is too slow for every call
_dequantized = WeakIdKeyDictionary()  # by the codes' storage, which views share


def multiply(
    x: Tensor | Scaled, weight: Scaled, transposed: bool, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    matrix = weight.t() if transposed else weight
    kernel, run = choice.plan(x, matrix, bias, dtype, fast)
    if not torch.compiler.is_compiling():
        note(weight.codes, kernel)
    return run(x, matrix, bias)


def note(codes: Tensor, kernel: choice.Kernel) -> None:
    if id(codes) not in CHOSEN:
        weakref.finalize(codes, CHOSEN.pop, id(codes), None)
    CHOSEN[id(codes)] = kernel


def note_dequantized(weight: Scaled) -> None:
    """For a product that none of our kernels takes, such as `bmm` or `einsum`."""
    if not torch.compiler.is_compiling() and type(weight.codes) is Tensor:
        _dequantized[weight.codes.untyped_storage()] = True


def note_grouped(codes: Tensor) -> None:
    """Stacked experts are back on our kernel, as after an adapter has been merged."""
    if not torch.compiler.is_compiling() and _dequantized and type(codes) is Tensor:
        _dequantized.pop(codes.untyped_storage(), None)


def observed(weight: Scaled) -> str | None:
    """The name of the kernel that last multiplied by a weight, if one has."""
    if (kernel := CHOSEN.get(id(weight.codes))) is not None:
        return kernel.name
    return choice.DEQUANTIZING if weight.codes.untyped_storage() in _dequantized else None
