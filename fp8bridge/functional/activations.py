"""Turning a layer's input into the matrix that the kernels take."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from fp8bridge.kernels import cast_cache
from fp8bridge.kernels.reference import autocast_dtype
from fp8bridge.kernels.scaling import ALIGNMENT, Scaled, Stack, round_up


def as_tokens(x: Tensor) -> Tensor:
    """One row per token, in autocast's dtype where that is on."""
    dtype = autocast_dtype(x.device)
    converted = x if dtype is None else x.to(dtype)
    tokens = converted if x.dim() == 2 else converted.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if converted is not x:
        cast_cache.note_copy(tokens, x)
    return tokens


def shaped_like(out: Tensor, x: Tensor) -> Tensor:
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


def with_padding(
    multiply: Callable[[Tensor, Tensor], Tensor], tokens: Tensor, weight: Tensor, multiple: int = ALIGNMENT
) -> Tensor:
    """`tokens @ weight.T` on a backend's own kernel, in whose three matmuls each size must suit tensor cores once."""
    out, shape = multiply(_padded(tokens, multiple), _padded(weight, multiple)), (tokens.shape[0], weight.shape[0])
    return out if out.shape == shape else out[: shape[0], : shape[1]].contiguous()


def _padded(matrix: Tensor, multiple: int) -> Tensor:
    """Zeros change no scale."""
    rows, columns = (round_up(max(size, 1), multiple) - size for size in matrix.shape)
    return nn.functional.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def parts(operand: Scaled | Stack | None) -> tuple[Tensor | None, Tensor | None]:
    """For `save_for_backward`."""
    return (None, None) if operand is None else (operand.codes, operand.scale)
