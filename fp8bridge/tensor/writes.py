"""Writing into an FP8 tensor, which may be a slice that shares its scales with the rest of a larger one."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge._torch.storages import WeakStorage, revived
from fp8bridge.kernels import reference
from fp8bridge.kernels.scaling import (
    E8M0,
    FLOAT_DTYPES,
    ROUND_UP,
    Block,
    Cast,
    Scaled,
    Stack,
    element_scales,
    scales_as,
)
from fp8bridge.tensor import blocks, geometry, grids, rounding, stacks
from fp8bridge.tensor.dither import ForwardCast
from fp8bridge.tensor.geometry import Geometry, Memory
from fp8bridge.tensor.wrappers import WRAPPERS, base_of, dequantized, is_fp8, is_view, reads_fp8, repack, unpack


class _RefinedSlice(NamedTuple):
    """A slice that holds copies of its scales, which every write must bring up to date."""

    codes: Geometry
    scale: Geometry
    scale_storage: WeakStorage
    block: Block


class _Origin(NamedTuple):
    """A matrix that has been sliced."""

    codes: Geometry
    scale: Tensor
    block: Block
    refined: list[_RefinedSlice]


class _Origins(dict[WeakStorage, list[_Origin]]):
    """By the codes' storage, which every view shares. One storage may hold several matrices."""

    limit = 0

    def add(self, codes: Tensor, origin: _Origin) -> None:
        if len(self) >= self.limit:
            for storage in [each for each in self if each.expired()]:
                del self[storage]
            self.limit = 2 * len(self)
        self.setdefault(WeakStorage(codes.untyped_storage()), []).append(origin)


_origins = _Origins()


def remember_slice(matrix: Scaled, part: Scaled) -> None:
    if type(matrix.codes) is not Tensor or not part.codes.numel():
        return
    if (origin := _origin(matrix)) is None:
        origin = _Origin(geometry.of(matrix.codes), matrix.scale, matrix.block, [])
        _origins.add(matrix.codes, origin)
    storage = part.scale.untyped_storage()
    if storage is not origin.scale.untyped_storage():
        new = _RefinedSlice(geometry.of(part.codes), geometry.of(part.scale), WeakStorage(storage), part.block)
        origin.refined[:] = [
            *(each for each in origin.refined if not each.scale_storage.expired() and each != new),
            new,
        ]


def origin_of(matrix: Scaled) -> Scaled | None:
    """The whole that a matrix is a slice of, or itself if it has been sliced."""
    origin = _origin(matrix)
    return None if origin is None else Scaled(matrix.codes.as_strided(*origin.codes), origin.scale, origin.block)


def write(target: Tensor, source: Tensor, is_edit: bool = False) -> None:
    """`is_edit` says that `source` was computed from the target's values."""
    base = base_of(target)
    matrix = unpack(base)
    WRAPPERS[type(base)].follow_write(base, source)
    if target.numel() == 0 or matrix.codes.is_meta:
        return
    whole = origin_of(matrix) or matrix
    owns_scales = not is_view(target) and _owns_scales(matrix, whole)
    new = _fitted(unpack(source), matrix) if owns_scales and is_fp8(source) and source.shape == target.shape else None
    if new is None and owns_scales:
        values = _values(source, target)
        exact = _without_small_update(dequantized(target, torch.float32), values, source.dtype) if is_edit else None
        if stacks.is_stack(target):
            new = _fitted(_stack_like(values, target, stacks.of(target), exact), matrix)
        if new is None:
            flat, exact = (
                values.reshape(matrix.codes.shape),
                None if exact is None else exact.reshape(matrix.codes.shape),
            )
            new = rounding.quantize(flat, _cast(base, matrix), _float_dtype(target), old=matrix, exact=exact)
    if new is not None:
        _overwrite(matrix, new)
    else:
        values = _through_view(target, source) if is_view(target) else _values(source, target)
        edited_in = source.dtype if is_edit else None
        _write_part(whole, matrix.codes, values.reshape(matrix.codes.shape), _cast(base, whole), edited_in)
    if (origin := _origin(matrix)) is not None:
        _update_copies(whole, origin.refined)


def quantize_like(values: Tensor, part: Tensor, trained: ForwardCast | None = None) -> Tensor:
    """A whole weight, as the recipe of an FP8 tensor stores it. That tensor may be one shard of such a weight."""
    matrix, values = unpack(part), values if values.dtype in FLOAT_DTYPES else values.to(torch.float32)
    if stacks.is_stack(part):
        codes, scale, block = _stack_like(values, part, trained=trained)
    else:
        flat = values.reshape(-1, values.shape[1] if part.dim() == 2 else matrix.codes.shape[1])
        codes, scale, block = rounding.quantize(flat, _whole_cast(part), _float_dtype(part), trained=trained)
    return _packed(Scaled(codes, scales_as(scale, matrix.scale.dtype), block), part, values)


def quantize_rows(whole: Tensor, rows: range, part: Tensor, device: torch.device) -> Scaled | None:
    """Those rows of `quantize_like(whole, part)`, from hardly more than them. None if they depend on the others."""
    cast, dtype, flat = _whole_cast(part), _float_dtype(part), whole.reshape(-1, unpack(part).codes.shape[1])
    if cast.block[0] != 1 or cast.block != unpack(part).block or grids.positions(flat, cast, dtype).is_uneven:
        return None
    codes, scale, block = kernels.quantize(flat[rows.start : rows.stop].to(device, dtype), cast)
    return Scaled(codes, scales_as(scale, unpack(part).scale.dtype), block)


def updated(whole: Tensor, values: Tensor, part: Tensor) -> Tensor:
    """What a write would make of a weight that has been gathered from shards like `part`, had it never been cut."""
    if stacks.is_stack(part):
        return whole.clone().copy_(values)
    gathered = unpack(whole)
    old = blocks.in_blocks(gathered, _whole_cast(part).block) or gathered
    new = rounding.quantize(values.reshape(old.codes.shape), _cast(part, old), _float_dtype(part), old=old)
    return _packed(new, part, values)


def _packed(matrix: Scaled, like: Tensor, values: Tensor) -> Tensor:
    out = repack(matrix, like, shape=values.shape)
    WRAPPERS[type(like)].follow_write(base_of(out), values)
    return out


def _whole_cast(part: Tensor) -> Cast:
    matrix, block = unpack(part), WRAPPERS[type(part)].recipe(part).weight.block
    candidates = (block, (block[1], block[0]), matrix.block)  # it may be stored transposed
    block = next(each for each in candidates if blocks.can_refine(matrix._replace(block=each), matrix.block))
    return _cast(part, matrix._replace(block=block))


def _stack_like(
    values: Tensor,
    part: Tensor,
    old: Stack | None = None,
    exact: Tensor | None = None,
    trained: ForwardCast | None = None,
) -> Scaled:
    block = stacks.expert_block(part, WRAPPERS[type(part)].recipe(part).weight.block)
    cast = _cast(part, unpack(part)._replace(block=block))
    return stacks.quantize(values, cast, dtype=_float_dtype(part), old=old, exact=exact, trained=trained)


def _origin(matrix: Scaled) -> _Origin | None:
    known = _origins.get(WeakStorage(matrix.codes.untyped_storage()), ()) if type(matrix.codes) is Tensor else ()
    return next((origin for origin in known if origin.codes.contains(geometry.of(matrix.codes))), None)


def _cast(tensor: Tensor, matrix: Scaled) -> Cast:
    cast = WRAPPERS[type(tensor)].recipe(tensor).weight._replace(block=matrix.block, dtype=matrix.codes.dtype)
    return cast._replace(rule=ROUND_UP) if matrix.scale.dtype == E8M0 else cast


def _values(source: Tensor, target: Tensor) -> Tensor:
    values = dequantized(source, torch.float32) if reads_fp8(source) else source
    return values.to(target.device, values.dtype if values.dtype in FLOAT_DTYPES else torch.float32).expand(
        target.shape
    )


def _float_dtype(target: Tensor) -> torch.dtype:
    return target.dtype if target.dtype in FLOAT_DTYPES else torch.float32


def _through_view(view: Tensor, source: Tensor) -> Tensor:
    """The values that the view's base has after the write."""
    base = base_of(view)
    if view.dtype == base.dtype:
        memory = Memory(dequantized(base, torch.float32), base)
        memory.window(view).copy_(_values(source, view))
    else:
        memory = Memory(dequantized(base), base)
        memory.window(view, view.dtype).copy_(source)
    return memory.window(base)


def _write_part(whole: Scaled, part: Tensor, values: Tensor, cast: Cast, edited_in: torch.dtype | None) -> None:
    """Requantizes the blocks whose values change. The others keep their codes and scales."""
    before = kernels.dequantize(whole, torch.float32)
    memory = Memory(before.clone(), whole.codes)
    memory.window(part).copy_(values)
    after = memory.window(whole.codes)
    exact = _without_small_update(before, after, edited_in) if edited_in else after == before
    new = rounding.quantize(after, cast, old=whole, exact=exact)
    changed = reference.block_amax((after != before).half(), whole.block) > 0
    by_element = element_scales(changed, whole.block, whole.codes.shape)
    codes = torch.where(by_element, new.codes.view(torch.uint8), whole.codes.view(torch.uint8))
    scale = torch.where(changed, scales_as(new.scale, whole.scale.dtype), whole.scale)
    _overwrite(whole, Scaled(codes.view(whole.codes.dtype), scale, whole.block))


def _without_small_update(before: Tensor, after: Tensor, dtype: torch.dtype) -> Tensor:
    """The elements that an edit in `dtype` has left alone, or has moved so far that the nearest code keeps that."""
    change, size = (after - before).abs(), before.abs()
    rounding_error = torch.finfo(dtype).eps / 2 if dtype in (torch.bfloat16, torch.float16) else 0
    return (change <= size * rounding_error) | (change > size / 2)


def _owns_scales(part: Scaled, whole: Scaled) -> bool:
    """Whether the rest of the matrix is safe from a change to the scales of `part`."""
    if part is whole:
        return True
    if part.scale.untyped_storage() is not whole.scale.untyped_storage():
        return False
    # Zero codes do not mind their scale, which is how FSDP's padding takes a shard exactly.
    return whole.codes.numel() == part.codes.numel() or _nonzero(whole) == _nonzero(part)


def _fitted(new: Scaled, matrix: Scaled) -> Scaled | None:
    """The same values in a matrix's own blocks, if those can hold them. A gathered weight has finer ones."""
    forms = [(each.codes.shape, each.codes.dtype, each.scale.dtype) for each in (new, matrix)]
    if forms[0] != forms[1]:
        return None
    if blocks.can_refine(new, matrix.block):
        return blocks.refine(new, matrix.block)
    return blocks.in_blocks(new, matrix.block) if type(new.scale) is Tensor else None


def _update_copies(whole: Scaled, slices: list[_RefinedSlice]) -> None:
    alive = [(part, storage) for part in slices if (storage := revived(part.scale_storage)) is not None]
    if alive:
        scales = element_scales(whole.scale, whole.block, whole.codes.shape).expand(whole.codes.shape)
        memory = Memory(scales, whole.codes)
        for part, storage in alive:
            (rows, columns), (size, stride, offset) = part.codes.shape, part.scale
            own = memory.window(whole.codes.as_strided(*part.codes))
            corners = own[:: part.block[0] or rows, :: part.block[1] or columns]
            whole.scale.new_empty(0).set_(storage, offset, size, stride).copy_(corners)


def _overwrite(matrix: Scaled, new: Scaled) -> None:
    matrix.codes.copy_(new.codes)
    matrix.scale.copy_(scales_as(new.scale, matrix.scale.dtype))


def _nonzero(matrix: Scaled) -> int:
    return int(matrix.codes.view(torch.uint8).count_nonzero())
