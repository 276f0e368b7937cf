"""An FP8 tensor on its way from or to a file.

Loaders stack, split, transpose and permute what they read. This tensor goes through such code with its codes intact:
where a cut or a joint misses a block boundary, scales are repeated. Any other op, a cast above all, gets its values.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge._torch.dispatch import is_composite, no_torch_function, shell, written_arguments
from fp8bridge._torch.pytree import tree_map_only
from fp8bridge.errors import UnsupportedOpError
from fp8bridge.kernels.formats import FLOAT_DTYPES, WHOLE, Block, Scaled, block_count, scales_as
from fp8bridge.tensor import stacks
from fp8bridge.tensor.wrappers import unpack

_POSED = torch.float8_e5m2fnuz  # no model has this dtype, so a loader's cast to the model's is never skipped
_aten = torch.ops.aten


class Scaling(NamedTuple):
    """How a weight was quantized, whatever has been done to its blocks since."""

    block: Block  # of a matrix that has a row for each output
    input_scale: float | None = None  # static
    is_mx: bool = False  # its scales were E8M0, one for each 32 inputs


class Coded(Tensor):
    codes: Tensor
    scale: Tensor  # fp32, with a dimension for each of the codes'
    block: tuple[int, ...]
    scaling: Scaling

    __torch_function__ = no_torch_function

    def __new__(cls, codes: Tensor, scale: Tensor, block: Sequence[int], scaling: Scaling) -> "Coded":
        with torch.inference_mode(False):  # or torch could not make it a view of one from outside that mode
            self: Coded = shell(cls, codes.shape, None, _POSED, codes.device)
        self.codes, self.scale, self.block, self.scaling = codes, scales_as(scale, torch.float32), tuple(block), scaling
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Coded(shape={tuple(self.shape)}, block={self.block})"

    @staticmethod
    def of(stored: Tensor, scaling: Scaling) -> "Coded":
        """Shares the memory of a model's FP8 weight."""
        if (stack := stacks.of(stored)) is not None:
            return Coded(stack.codes, stack.scale, (1, *stack.block), scaling)
        return Coded(*unpack(stored), scaling).reshaped(stored.shape)

    def matrix(self, is_stack: bool = False) -> Scaled:
        """With a row for each index of the first dimension, or with a stack's matrices one below the other."""
        if is_stack:
            height = math.gcd(self.block[1], self.shape[1])
            fine = self.refined((1, height, self.block[2]))
            return Scaled(fine.codes.flatten(0, 1), fine.scale.flatten(0, 1), (height, self.block[2]))
        flat = self.reshaped((*(self.shape[:1] or (1,)), math.prod(self.shape[1:])))
        return Scaled(flat.codes, flat.scale, (flat.block[0], flat.block[1]))

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        if self.is_meta or not self.numel():
            return torch.empty(self.shape, dtype=dtype, device=self.device)
        values = kernels.dequantize(self.matrix(self.dim() == 3), dtype if dtype in FLOAT_DTYPES else torch.float32)
        return values.reshape(self.shape).to(dtype)

    def refined(self, block: Sequence[int]) -> "Coded":
        """`block` must divide the tensor's own."""
        scale = self.scale
        for dim, (old, new, size) in enumerate(zip(self.block, block, self.shape, strict=True)):
            if old != new:
                count = block_count(size, new)
                scale = scale.repeat_interleave(old // new if old else count, dim).narrow(dim, 0, count)
        return Coded(self.codes, scale, block, self.scaling)

    def in_blocks(self, block: Sequence[int]) -> "Coded | None":
        """The same values under other blocks. None if the scales differ within one of those."""
        common = [math.gcd(old, new) for old, new in zip(self.block, block, strict=True)]
        fine = self.refined(common).scale
        steps = (
            new // unit if new else max(size, 1) for new, unit, size in zip(block, common, fine.shape, strict=True)
        )
        out = Coded(self.codes, fine[tuple(slice(None, None, step) for step in steps)], block, self.scaling)
        return out if out.refined(common).scale.equal(fine) else None

    def cut(self, dim: int, span: range) -> "Coded":
        span, before = span or range(0), (slice(None),) * dim
        codes = self.codes[(*before, slice(span.start, span.stop, span.step))]
        if self.block[dim] == WHOLE:
            return Coded(codes, self.scale, self.block, self.scaling)
        extent = math.gcd(self.block[dim], span.start) if span.step == 1 else 1
        fine = self.refined(_with(self.block, dim, extent))
        scale = fine.scale[(*before, slice(span.start // extent, block_count(span.stop, extent), span.step))]
        return Coded(codes, scale, fine.block, self.scaling)

    def permuted(self, dims: list[int]) -> "Coded":
        return Coded(self.codes.permute(dims), self.scale.permute(dims), [self.block[d] for d in dims], self.scaling)

    def reshaped(self, shape: Sequence[int]) -> "Coded":
        """The dimensions at either end that keep their size keep their blocks."""
        codes = self.codes.reshape(shape)
        if codes.shape == self.shape:
            return self.refined(self.block)
        old, new = ([dim for dim, size in enumerate(each.shape) if size != 1] for each in (self, codes))
        block = [WHOLE] * codes.dim()
        for end in (0, -1):
            while old and new and self.shape[old[end]] == codes.shape[new[end]]:
                block[new.pop(end)] = self.block[old.pop(end)]
        fine = self
        if any(self.block[dim] for dim in old):
            fine = self.refined([1 if dim in old else extent for dim, extent in enumerate(self.block)])
            block = [1 if dim in new else extent for dim, extent in enumerate(block)]
        return Coded(codes, fine.scale.reshape(grid(codes.shape, block)), block, self.scaling)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, rule = kwargs or {}, _RULES.get(func.overloadpacket)
        if rule is not None and (out := rule(func, *args, **kwargs)) is not NotImplemented:
            return out
        if is_composite(func):
            return func.decompose(*args, **kwargs)
        if any(isinstance(each, Coded) for each in written_arguments(func, args, kwargs)):
            raise UnsupportedOpError(f"{func}, by a loader's conversion,")
        args, kwargs = tree_map_only(Coded, lambda each: each.dequantized(torch.float32), (args, kwargs))
        return func(*args, **kwargs)


def grid(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """The shape of the scales."""
    return tuple(block_count(size, extent) for size, extent in zip(shape, block, strict=True))


def _with(block: Sequence[int], dim: int, extent: int) -> list[int]:
    return [*block[:dim], extent, *block[dim + 1 :]]


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, device="meta")


def _reshape(func: Any, tensor: Coded, *args: Any, **kwargs: Any) -> Any:
    is_bitcast = func is _aten.view.dtype
    return NotImplemented if is_bitcast else tensor.reshaped(func(_meta(tensor), *args, **kwargs).shape)


def _transpose(func: Any, tensor: Coded, first: int = 0, second: int = -1) -> Coded:
    dims = list(range(tensor.dim()))
    dims[first], dims[second] = dims[second], dims[first]
    return tensor.permuted(dims)


def _slice(func: Any, tensor: Coded, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Coded:
    return tensor.cut(dim % tensor.dim(), range(tensor.shape[dim])[start:end:step])


def _select(func: Any, tensor: Coded, dim: int, index: int) -> Tensor:
    return tensor.narrow(dim, index, 1).squeeze(dim)


def _split(func: Any, tensor: Coded, sizes: Any, dim: int = 0) -> list[Tensor]:
    return [tensor.narrow(dim, each.storage_offset(), len(each)) for each in func(_meta_line(tensor, dim), sizes)]


def _meta_line(tensor: Tensor, dim: int) -> Tensor:
    return torch.empty(tensor.shape[dim], device="meta")


def _index_select(func: Any, tensor: Coded, dim: int, indices: Tensor) -> Coded:
    fine = tensor.refined(_with(tensor.block, dim % tensor.dim(), min(tensor.block[dim], 1)))
    codes = fine.codes.view(torch.uint8).index_select(dim, indices).view(fine.codes.dtype)
    return Coded(
        codes, fine.scale.index_select(dim, indices) if fine.block[dim] else fine.scale, fine.block, fine.scaling
    )


def _cat(func: Any, parts: Sequence[Any], dim: int = 0) -> Any:
    if not all(isinstance(each, Coded) for each in parts) or len({each.codes.dtype for each in parts}) > 1:
        return NotImplemented
    dim, first = dim % parts[0].dim(), parts[0]
    block = [math.gcd(*extents) for extents in zip(*(each.block for each in parts), strict=True)]
    block[dim] = math.gcd(block[dim], *(each.shape[dim] for each in (parts if block[dim] == WHOLE else parts[:-1])))
    codes = torch.cat([each.codes.view(torch.uint8) for each in parts], dim).view(first.codes.dtype)
    scale = torch.cat([each.refined(block).scale for each in parts], dim)
    # The parts now share their input, and the largest of their scales saturates none of it.
    static = [each.scaling.input_scale for each in parts]
    return Coded(codes, scale, block, first.scaling._replace(input_scale=None if None in static else max(static)))


def _to_copy(func: Any, tensor: Coded, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    device = device or tensor.device
    moved = Coded(tensor.codes.to(device), tensor.scale.to(device), tensor.block, tensor.scaling)
    return moved if dtype in (None, _POSED) else moved.dequantized(dtype)


_BY_NAMES: dict[str, Callable[..., Any]] = {
    "view _unsafe_view squeeze unsqueeze alias detach clone": _reshape,
    "t transpose": _transpose,
    "permute": lambda func, tensor, dims: tensor.permuted(dims),
    "slice": _slice,
    "select": _select,
    "unbind": lambda func, tensor, dim=0: [tensor.select(dim, index) for index in range(tensor.shape[dim])],
    "split split_with_sizes": _split,
    "index_select": _index_select,
    "cat": _cat,
    "stack": lambda func, parts, dim=0: _cat(func, [each.unsqueeze(dim) for each in parts], dim),
    "_to_copy": _to_copy,
}
_RULES = {getattr(_aten, name): rule for names, rule in _BY_NAMES.items() for name in names.split()}
