"""Shapes, strides and offsets: where a float tensor's elements would lie in memory."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

OFFSET = "_fp8bridge_offset"
"""An attribute of an FP8 view. torch cannot pickle or compile a wrapper that has a storage offset of its own."""
_WIDEST = 16  # bytes in an element of any dtype


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        """One past the last element."""
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    def contains(self, other: "Geometry") -> bool:
        """Whether the other lies between this one's first element and its last."""
        return self.offset <= other.offset and other.end <= self.end


def offset_of(tensor: Tensor) -> Any:
    return getattr(tensor, OFFSET, 0) or tensor.storage_offset()


def of(tensor: Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), offset_of(tensor))


def meta_twin(tensor: Tensor) -> Tensor:
    """A tensor without memory, on which torch itself works out the geometry of a view or a copy."""
    place = of(tensor)
    return torch.empty(place.end, dtype=tensor.dtype, device="meta").as_strided(*place)


class Memory:
    """Float values, laid out as `like` claims to be, so that the geometry of any view of `like` applies to them."""

    def __init__(self, values: Tensor, like: Tensor) -> None:
        place = of(like)
        self.start = place.offset - place.offset % _WIDEST  # so that it can be read as any dtype
        size = place.end - self.start
        if like.is_contiguous() and size == like.numel() and size % _WIDEST == 0:
            self.buffer = values.contiguous().view(-1)
        else:
            self.buffer = values.new_zeros(size + -size % _WIDEST)
            self.window(like).copy_(values)

    def window(self, view: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        buffer = self.buffer if dtype is None else self.buffer.view(dtype)
        start = self.start * self.buffer.itemsize // buffer.itemsize
        return buffer.as_strided(view.shape, view.stride(), offset_of(view) - start if view.numel() else 0)
