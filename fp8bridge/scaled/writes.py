"""Writing into an FP8 tensor, which may be a slice that shares its scales with the rest of a larger one."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fp8bridge import kernels
from fp8bridge.kernels.formats import Block, Scaled, element_scales
from fp8bridge.scaled import blocks
from fp8bridge.scaled.wrappers import WRAPPERS, Wrapper, dequantized, is_fp8, unpack


class _Origin(NamedTuple):
    geometry: tuple[torch.Size, tuple[int, ...], int]
    scale: Tensor
    block: Block


# Keyed by the codes' storage, which every view shares and no clone or pickle takes along.
_origins = WeakIdKeyDictionary()


def remember_origin(matrix: Scaled) -> None:
    """Call before slicing a matrix."""
    if type(matrix.codes) is Tensor:
        _origins.setdefault(
            matrix.codes.untyped_storage(), _Origin(_geometry(matrix.codes), matrix.scale, matrix.block)
        )


def write(target: Tensor, source: Tensor) -> None:
    wrapper, matrix = WRAPPERS[type(target)], unpack(target)
    if matrix.codes.numel() == 0 or matrix.codes.is_meta:
        return
    whole = _sharing_scales(matrix)
    if whole is None and is_fp8(source):
        new = unpack(source)
        same_form = (new.codes.shape, new.codes.dtype, source.shape) == (
            matrix.codes.shape,
            matrix.codes.dtype,
            target.shape,
        )
        if same_form and blocks.can_refine(new, matrix.block):
            return _overwrite(matrix, blocks.refine(new, matrix.block))
    values = dequantized(source, torch.float32) if is_fp8(source) else source.to(target.dtype)
    values = values.to(matrix.codes.device).expand(target.shape).reshape(matrix.codes.shape)
    if whole is None:
        _overwrite(matrix, kernels.quantize(values, wrapper.weight_cast(matrix)))
    else:
        _write_part(wrapper, whole, matrix, values)


def _sharing_scales(part: Scaled) -> Scaled | None:
    """The matrix that `part` was cut from, if it would notice a change to the scales of `part` alone."""
    origin = _origins.get(part.codes.untyped_storage()) if type(part.codes) is Tensor else None
    if origin is None:
        return None
    whole = Scaled(part.codes.as_strided(*origin.geometry), origin.scale, origin.block)
    same_scales = part.scale.untyped_storage() is whole.scale.untyped_storage()
    # Zero codes do not mind their scale, which is how FSDP's padding takes a shard exactly.
    if same_scales and (whole.codes.numel() == part.codes.numel() or _nonzero(whole) == _nonzero(part)):
        return None
    return whole


def _write_part(wrapper: Wrapper, whole: Scaled, part: Scaled, values: Tensor) -> None:
    floats = values.new_empty(whole.codes.untyped_storage().nbytes(), dtype=torch.float32)
    all_floats, part_floats = floats.as_strided(*_geometry(whole.codes)), floats.as_strided(*_geometry(part.codes))
    all_floats.copy_(kernels.dequantize(whole, torch.float32))
    part_floats.copy_(values)
    _overwrite(whole, kernels.quantize(all_floats, wrapper.weight_cast(whole)))
    # A refined slice holds copies of its scales.
    all_floats.copy_(element_scales(whole.scale, whole.block, whole.codes.shape))
    part.scale.copy_(part_floats[:: part.block[0] or part.codes.shape[0], :: part.block[1] or part.codes.shape[1]])


def _overwrite(matrix: Scaled, new: Scaled) -> None:
    matrix.codes.copy_(new.codes)
    matrix.scale.copy_(new.scale)


def _nonzero(matrix: Scaled) -> int:
    return int(matrix.codes.view(torch.uint8).count_nonzero())


def _geometry(codes: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    return codes.shape, codes.stride(), int(codes.storage_offset())
