"""Writing into an FP8 tensor, which may be a slice that shares its scales with the rest of a larger one."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from fp8bridge import kernels
from fp8bridge.errors import warn
from fp8bridge.kernels.formats import Block, Scaled, element_scales
from fp8bridge.scaled import blocks
from fp8bridge.scaled.wrappers import WRAPPERS, dequantized, is_fp8, unpack

_Geometry = tuple[torch.Size, tuple[int, ...], int]


class _RefinedSlice(NamedTuple):
    """A slice that holds copies of its scales, which every write must bring up to date."""

    codes: _Geometry
    scale: _Geometry
    scale_storage: "weakref.ref[UntypedStorage]"
    block: Block


class _Origin(NamedTuple):
    codes: _Geometry
    scale: Tensor
    block: Block
    refined: list[_RefinedSlice]


# Keyed by the codes' storage, which every view shares and no clone or pickle takes along.
_origins = WeakIdKeyDictionary()


def remember_slice(matrix: Scaled, part: Scaled) -> None:
    if type(matrix.codes) is not Tensor:
        return
    origin = _origins.setdefault(matrix.codes.untyped_storage(), _Origin(_geometry(matrix.codes), *matrix[1:], []))
    storage = part.scale.untyped_storage()
    if storage is not matrix.scale.untyped_storage() and part.codes.numel():
        origin.refined[:] = [alive for alive in origin.refined if alive.scale_storage() is not None]
        origin.refined.append(
            _RefinedSlice(_geometry(part.codes), _geometry(part.scale), weakref.ref(storage), part.block)
        )


def write(target: Tensor, source: Tensor) -> None:
    matrix = unpack(target)
    if matrix.codes.numel() == 0 or matrix.codes.is_meta:
        return
    origin = _origins.get(matrix.codes.untyped_storage()) if type(matrix.codes) is Tensor else None
    whole = matrix if origin is None else Scaled(matrix.codes.as_strided(*origin.codes), origin.scale, origin.block)
    owns_scales = origin is None or _owns_scales(matrix, whole)
    new = unpack(source) if is_fp8(source) and source.shape == target.shape else None
    if owns_scales and new is not None and _fits(new, matrix):
        _overwrite(matrix, blocks.refine(new, matrix.block))
    else:
        values = dequantized(source, torch.float32) if is_fp8(source) else source.to(target.dtype)
        values = values.to(matrix.codes.device).expand(target.shape).reshape(matrix.codes.shape)
        if not owns_scales:
            floats = _laid_out_like(whole, kernels.dequantize(whole, torch.float32))
            floats.as_strided(*_geometry(matrix.codes)).copy_(values)
            matrix, values = whole, floats
        _overwrite(matrix, kernels.quantize(values, WRAPPERS[type(target)].weight_cast(matrix)))
    if origin is not None:
        _update_copies(whole, origin.refined)


def update(target: Tensor, values: Tensor) -> None:
    """A write of values close to the old ones, as when an adapter is merged. Rounding takes most of those back."""
    before = dequantized(target, torch.float32)
    write(target, values)
    if not before.is_meta:
        change = values.float() - before
        if ((dequantized(target, torch.float32) - before) * change).sum() < change.square().sum() / 2:
            warn(_ERASED)


_ERASED = (
    "Rounding to FP8 erased more than half of an update to a stored weight. To merge a LoRA adapter, load the float "
    "model, merge it there with PeftModel.from_pretrained(model, adapter).merge_and_unload(), and prepare the result. "
    "Or leave the adapter unmerged."
)


def _owns_scales(part: Scaled, whole: Scaled) -> bool:
    """Whether the rest of the matrix is safe from a change to the scales of `part`."""
    if part.scale.untyped_storage() is not whole.scale.untyped_storage():
        return False
    # Zero codes do not mind their scale, which is how FSDP's padding takes a shard exactly.
    return whole.codes.numel() == part.codes.numel() or _nonzero(whole) == _nonzero(part)


def _fits(new: Scaled, matrix: Scaled) -> bool:
    same_form = (new.codes.shape, new.codes.dtype) == (matrix.codes.shape, matrix.codes.dtype)
    return same_form and blocks.can_refine(new, matrix.block)


def _update_copies(whole: Scaled, slices: list[_RefinedSlice]) -> None:
    alive = [(part, storage) for part in slices if (storage := part.scale_storage()) is not None]
    if alive:
        scales = _laid_out_like(whole, element_scales(whole.scale, whole.block, whole.codes.shape))
        for part, storage in alive:
            (rows, columns), (size, stride, offset) = part.codes[0], part.scale
            corners = scales.as_strided(*part.codes)[:: part.block[0] or rows, :: part.block[1] or columns]
            whole.scale.new_empty(0).set_(storage, offset, size, stride).copy_(corners)


def _laid_out_like(matrix: Scaled, values: Tensor) -> Tensor:
    """Floats at the same offsets as the codes, so that the geometry of any slice of the codes applies to them."""
    buffer = values.new_empty(matrix.codes.untyped_storage().nbytes())
    return buffer.as_strided(*_geometry(matrix.codes)).copy_(values)


def _overwrite(matrix: Scaled, new: Scaled) -> None:
    matrix.codes.copy_(new.codes)
    matrix.scale.copy_(new.scale)


def _nonzero(matrix: Scaled) -> int:
    return int(matrix.codes.view(torch.uint8).count_nonzero())


def _geometry(codes: Tensor) -> _Geometry:
    return codes.shape, codes.stride(), int(codes.storage_offset())
