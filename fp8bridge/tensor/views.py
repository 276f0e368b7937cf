"""The view ops. A view shares its codes with the tensor that it was taken from, as a float view shares memory.

Where the result is again a matrix, or a reshaped one, it keeps its class and can be multiplied by. Any other view is
an `Fp8View`, which reads and writes through its base.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fp8bridge._torch.dispatch import shell
from fp8bridge.errors import UnsupportedOpError
from fp8bridge.kernels.scaling import Scaled
from fp8bridge.tensor import blocks, geometry, padding, writes
from fp8bridge.tensor.geometry import offset_of
from fp8bridge.tensor.subclass import Subclass
from fp8bridge.tensor.wrappers import (
    BASE,
    WRAPPERS,
    base_of,
    dequantized,
    is_fp8,
    is_view,
    repack,
    unpack,
    with_layout,
)

aten = torch.ops.aten
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "expand")


class Fp8View(Subclass):
    def __new__(cls, base: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int, dtype: Any) -> "Fp8View":
        self = cast(Fp8View, shell(cls, shape, stride, dtype, base.device))
        vars(self).update({BASE: base, geometry.OFFSET: offset})
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8View(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, torch.dtype]]:
        return [BASE], (offset_of(self) - offset_of(base_of(self)), self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], meta: Any, shape: Any, stride: Any) -> "Fp8View":
        return Fp8View(parts[BASE], shape, stride, offset_of(parts[BASE]) + meta[0], meta[1])


def apply(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if func in (aten.detach.default, aten.alias.default):
        return alias(tensor)
    name, wanted = func.overloadpacket.__name__, func(geometry.meta_twin(tensor), *args, **kwargs)
    if name == "as_strided":
        return _as_strided(tensor, wanted, *args, **kwargs)
    if not isinstance(wanted, Tensor):
        return _parts(func, tensor, wanted, *args, **kwargs)
    if wanted.is_neg():
        return func(dequantized(tensor), *args, **kwargs)
    if is_view(tensor) or wanted.dtype != tensor.dtype:
        return view(base_of(tensor), wanted)
    if name in _RESHAPES and wanted.numel() == tensor.numel():
        return _reshaped(tensor, wanted)
    return _RULES[name](tensor, wanted, *args, **kwargs) if name in _RULES else view(tensor, wanted)


def alias(tensor: Tensor) -> Tensor:
    if is_view(tensor):
        return view(alias(base_of(tensor)), tensor)
    codes, scale, block = unpack(tensor)
    out = repack(Scaled(aten.alias(codes), aten.alias(scale), block), tensor, shape=tensor.shape)
    return padding.keep_notes(_placed(out, tensor), tensor)


def view(base: Tensor, wanted: Tensor) -> Tensor:
    """The view of an FP8 tensor that has the geometry of `wanted`."""
    if (wanted.dtype, wanted.numel(), offset_of(wanted)) == (base.dtype, base.numel(), offset_of(base)):
        is_same = (wanted.shape, wanted.stride()) == (base.shape, base.stride())
        if is_same or (wanted.is_contiguous() and base.is_contiguous()):
            return _reshaped(base, wanted)
    return _general(base, wanted)


def matrix_dim(tensor: Tensor, dim: int) -> tuple[int, int] | None:
    """The dimension of the codes that a tensor's runs along, and how many of those one step is. None if neither."""
    codes = unpack(tensor).codes
    if codes.shape == tensor.shape:
        return dim % 2, 1
    step, columns = math.prod(tensor.shape[1:]), codes.shape[1]
    is_rows = tensor.dim() > 1 and dim % tensor.dim() == 0 and step and columns and step % columns == 0
    return (0, step // columns) if is_rows else None


def _general(base: Tensor, wanted: Tensor) -> Tensor:
    # An alias, because Module.to swaps the contents of a parameter, and its views must not follow.
    return Fp8View(alias(base), *geometry.of(wanted), wanted.dtype)


def _placed(tensor: Tensor, wanted: Tensor) -> Tensor:
    return with_layout(tensor, wanted.stride(), offset_of(wanted))


def _reshaped(tensor: Tensor, wanted: Tensor) -> Tensor:
    out = alias(tensor)
    posed = out if wanted.shape == tensor.shape else WRAPPERS[type(tensor)].reshape(out, wanted.shape)
    return _general(tensor, wanted) if posed is None else _placed(posed, wanted)


def _transpose(tensor: Tensor, wanted: Tensor, *dims: Any) -> Tensor:
    if unpack(tensor).codes.shape != tensor.shape:
        return view(tensor, wanted)
    order = [1, 0] if not dims else dims[0] if len(dims) == 1 else [(dims[0] - dims[1]) % 2]
    return _placed(repack(unpack(tensor).t(), tensor), wanted) if order[0] % 2 else alias(tensor)


def _slice(
    tensor: Tensor, wanted: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    along = matrix_dim(tensor, dim)
    if along is None or (step > 1 and along[1] > 1):
        return view(tensor, wanted)
    start, end, _ = slice(start, end).indices(tensor.shape[dim])
    matrix = unpack(tensor)
    part = blocks.cut(matrix, along[0], start * along[1], max(start, end) * along[1], step)
    writes.remember_slice(matrix, part)
    out = _placed(repack(part, tensor, shape=wanted.shape), wanted)
    return padding.keep_notes(out, tensor) if along[0] == 0 and start == 0 else out


def _select(tensor: Tensor, wanted: Tensor, dim: int, index: int) -> Tensor:
    if matrix_dim(tensor, dim) is None:
        return view(tensor, wanted)
    start = range(tensor.shape[dim])[index]
    line = _slice(tensor, geometry.meta_twin(tensor).narrow(dim, start, 1), dim, start, start + 1)
    return _reshaped(line, wanted) if is_fp8(line) else line.squeeze(dim)


def _parts(func: Any, tensor: Tensor, wanted: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    if is_view(tensor):
        return [view(base_of(tensor), each) for each in wanted]
    if func is aten.unbind.int:
        dim = kwargs.get("dim", args[0] if args else 0)
        return [_select(tensor, each, dim, index) for index, each in enumerate(wanted)]
    size, dim = args[0], kwargs.get("dim", args[1] if len(args) > 1 else 0)
    if isinstance(size, int) and size < tensor.shape[dim] and (along := matrix_dim(tensor, dim)):
        # Equal chunks get equal blocks, so that ranks can exchange them.
        refined = blocks.for_chunks(unpack(tensor), along[0], size * along[1])
        writes.remember_slice(unpack(tensor), refined)
        tensor = _placed(repack(refined, tensor, shape=tensor.shape), tensor)
    parts, start = [], 0
    for each in wanted:
        parts.append(_slice(tensor, each, dim, start, start + each.shape[dim]))
        start += each.shape[dim]
    return parts


def _as_strided(tensor: Tensor, wanted: Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    if storage_offset is not None and offset_of(tensor):  # its storage_offset() says 0, so either could be meant
        raise UnsupportedOpError("An as_strided of a slice with a storage_offset, which may lie outside the tensor,")
    base = base_of(tensor)
    place = geometry.of(base)
    is_dense = place.end - place.offset == base.numel()
    if wanted.numel() and not (is_dense and place.contains(geometry.of(wanted)) and tensor.dtype == base.dtype):
        raise UnsupportedOpError("An as_strided that may reach outside the tensor")
    same_start = offset_of(wanted) == place.offset and wanted.is_contiguous() and base.is_contiguous()
    if same_start and wanted.dim() == base.dim() > 0 and wanted.shape[1:] == base.shape[1:]:
        return _slice(base, wanted, 0, 0, wanted.shape[0])  # how FSDP drops its padding
    return view(base, wanted)


_RULES: dict[str, Callable[..., Tensor]] = {"slice": _slice, "select": _select}
_RULES |= dict.fromkeys(("t", "transpose", "permute"), _transpose)
