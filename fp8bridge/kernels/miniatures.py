"""Small stand-ins for the operands of a real call, on which a self-test runs the same binary as that call.

Triton compiles a kernel for each mix of sizes and strides that are 1, multiples of 16, or neither.
"""

import torch
from torch import Tensor

from fp8bridge.kernels.scaling import ALIGNMENT, LONGEST_ROW

Miniature = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape and its strides."""

ROWS, COLUMNS = 144, 656  # which no tile divides
DENSE: Miniature = (ROWS, COLUMNS), (COLUMNS, 1)
_LONGEST_STEP = 512  # of a matmul along its inner dimension


def size(real: int, least: int) -> int:
    """Returns a size from `least` on that is of the same kind as the real one."""
    if real <= 1:
        return real
    aligned = least + -least % ALIGNMENT
    return aligned if real % ALIGNMENT == 0 else aligned + 3


def inner_size(real: int, least: int = _LONGEST_STEP) -> int:
    """Returns an inner size that the same steps divide as the real one."""
    step = real & -real
    return size(real, least) if step < ALIGNMENT else least + min(step, _LONGEST_STEP)


def of(x: Tensor, rows: int | None = None, columns: int | None = None) -> Miniature:
    """Takes a matrix or a stack, and maybe the sizes that its stand-in must have."""
    shape = (*[3] * (x.dim() - 2), rows or size(x.shape[-2], ROWS), columns or size(x.shape[-1], COLUMNS))
    strides, span = [0] * x.dim(), 1
    for dim in sorted(range(x.dim()), key=lambda dim: (x.stride(dim), -dim)):
        if x.stride(dim) > 1:
            strides[dim] = span if span > 1 and size(span, 2) == size(x.stride(dim), 2) else size(x.stride(dim), span)
        else:
            strides[dim] = x.stride(dim)
        span += (shape[dim] - 1) * strides[dim]
    return shape, tuple(strides)


def of_whole_rows(x: Tensor) -> Miniature:
    """Keeps the width, since a kernel that takes a whole row at once is compiled for that."""
    return of(x, columns=x.shape[1] if x.shape[1] <= LONGEST_ROW else size(x.shape[1], LONGEST_ROW + 1))


def laid_out(values: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Returns the values with those strides. Where these overlap, as a broadcast's do, some values repeat."""
    span = 1 + sum((length - 1) * step for length, step in zip(values.shape, strides, strict=True))
    raw = values.view(torch.uint8) if values.itemsize == 1 else values
    memory = raw.new_zeros(span)
    memory[torch.arange(span).as_strided(values.shape, strides)] = raw
    return memory.as_strided(values.shape, strides).view(values.dtype)


def moved(x: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor with its gaps and overlaps, which `to` would close."""
    memory = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    return memory.to(device).as_strided(x.shape, x.stride(), x.storage_offset())
