"""The kernel that each stored weight runs on.

It is filed under the weight's codes, weakly. So no copy or pickle takes it along, and a weight that has moved, or has
been gathered into new buffers, is checked and gets its kernel anew.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fp8bridge.kernels import choice
from fp8bridge.kernels.formats import Cast, Scaled, check_scales


class _Chosen(NamedTuple):
    scale: Tensor
    use: object
    kernel: choice.Kernel


_chosen = WeakIdKeyDictionary()
_dequantized = WeakIdKeyDictionary()  # by the codes' storage, which views share


def multiply(
    x: Tensor | Scaled, weight: Scaled, transposed: bool, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    matrix = weight.t() if transposed else weight
    if torch.compiler.is_compiling():
        return choice.matmul(x, matrix, bias, dtype, fast)
    chosen, cast = _chosen.get(weight.codes), choice.cast_of(x)
    if chosen is None or chosen.scale is not weight.scale or chosen.use != (cast, matrix.block):
        check_scales(matrix)
        kernel = choice.choose(matrix.codes.device, cast, Cast(matrix.block, matrix.codes.dtype))
        chosen = _chosen[weight.codes] = _Chosen(weight.scale, (cast, matrix.block), kernel)
    return choice.run(chosen.kernel, x, matrix, bias, dtype, fast)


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
    if (chosen := _chosen.get(weight.codes)) is not None:
        return str(chosen.kernel.name)
    return choice.DEQUANTIZING if weight.codes.untyped_storage() in _dequantized else None
