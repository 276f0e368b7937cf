"""Cutting, joining and reshaping scaled tensors of any number of dimensions, without changing a value.

Where a cut or a joint misses a block boundary, the block is refined by repeating its scale: (128, 128) may become
(1, 128). WHOLE is zero, so the greatest common divisor of two extents is always the coarsest one that fits both.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8bridge.kernels.scaling import E8M0, WHOLE, Block, Scaled, block_count, grid, pad_codes


def refine(matrix: Scaled, block: Block) -> Scaled:
    """`block` must divide the matrix's own."""
    scale = matrix.scale
    for dim, (old, new) in enumerate(zip(matrix.block, block, strict=True)):
        if old != new:
            count = block_count(matrix.codes.shape[dim], new)
            scale = scale.repeat_interleave(count if old == WHOLE else old // new, dim).narrow(dim, 0, count)
    return Scaled(matrix.codes, scale, block)


def in_blocks(matrix: Scaled, block: Block) -> Scaled | None:
    """The same values under other blocks. None if the scales differ within one of those."""
    common = common_block([matrix.block, block])
    fine = refine(matrix, common)
    if common == block:
        return fine
    sizes = zip(block, common, fine.scale.shape, strict=True)
    corners = tuple(slice(None, None, new // unit if new else max(count, 1)) for new, unit, count in sizes)
    out = Scaled(matrix.codes, fine.scale[corners].contiguous(), block)
    return out if refine(out, common).scale.equal(fine.scale) else None


def common_block(blocks: Sequence[Block]) -> Block:
    return tuple(math.gcd(*extents) for extents in zip(*blocks, strict=True))


def can_refine(matrix: Scaled, block: Block) -> bool:
    return common_block([matrix.block, block]) == block


def cut(matrix: Scaled, dim: int, start: int, stop: int, step: int = 1) -> Scaled:
    """The codes are a view. So are the scales, unless they had to be refined."""
    codes = matrix.codes[_along(dim, slice(start, stop, step))]
    if matrix.block[dim] == WHOLE:
        return matrix._replace(codes=codes)
    extent = math.gcd(matrix.block[dim], start) if step == 1 else 1
    _, scale, block = refine(matrix, _replace(matrix.block, dim, extent))
    return Scaled(codes, scale[_along(dim, slice(start // extent, block_count(stop, extent), step))], block)


def join(parts: Sequence[Scaled], dim: int) -> Scaled:
    block = common_block([part.block for part in parts])
    block = _replace(block, dim, math.gcd(block[dim], *(part.codes.shape[dim] for part in parts[:-1])))
    codes = torch.cat([part.codes.view(torch.uint8) for part in parts], dim).view(parts[0].codes.dtype)
    return Scaled(codes, torch.cat([refine(part, block).scale for part in parts], dim), block)


def pick(matrix: Scaled, dim: int, indices: Tensor) -> Scaled:
    codes = matrix.codes.view(torch.uint8).index_select(dim, indices).view(matrix.codes.dtype)
    if matrix.block[dim] == WHOLE:
        return matrix._replace(codes=codes)
    return Scaled(codes, matrix.scale.index_select(dim, indices // matrix.block[dim]), _replace(matrix.block, dim, 1))


def permute(tensor: Scaled, dims: list[int]) -> Scaled:
    return Scaled(tensor.codes.permute(dims), tensor.scale.permute(dims), tuple(tensor.block[dim] for dim in dims))


def reshape(tensor: Scaled, shape: Sequence[int]) -> Scaled:
    """The dimensions at either end that keep their size keep their blocks."""
    codes = tensor.codes.reshape(shape)
    if codes.shape == tensor.codes.shape:
        return tensor
    old, new = ([dim for dim, size in enumerate(each.shape) if size != 1] for each in (tensor.codes, codes))
    block = [WHOLE] * codes.dim()
    for end in (0, -1):
        while old and new and tensor.codes.shape[old[end]] == codes.shape[new[end]]:
            block[new.pop(end)] = tensor.block[old.pop(end)]
    if any(tensor.block[dim] for dim in old):
        tensor = refine(tensor, tuple(1 if dim in old else extent for dim, extent in enumerate(tensor.block)))
        block = [1 if dim in new else extent for dim, extent in enumerate(block)]
    return Scaled(codes, tensor.scale.reshape(grid(codes.shape, tuple(block))), tuple(block))


def as_matrix(tensor: Scaled, is_stack: bool) -> Scaled:
    """With a row for each index of the first dimension, or with a stack's matrices one below the other."""
    shape = tensor.codes.shape
    if not is_stack:
        return reshape(tensor, (*(shape[:1] or (1,)), math.prod(shape[1:])))
    codes, scale, block = refine(tensor, (1, math.gcd(tensor.block[1], shape[1]), tensor.block[2]))
    return Scaled(codes.flatten(0, 1), scale.flatten(0, 1), block[1:])


def shard_block(block: Block, rows: int) -> Block:
    """The block that fits any shard that starts at a multiple of `rows`."""
    return WHOLE if block[0] == WHOLE else math.gcd(block[0], rows), block[1]


def for_chunks(matrix: Scaled, dim: int, size: int) -> Scaled:
    """Refined so that no chunk of `size` along `dim` cuts a block."""
    return refine(matrix, shard_block(matrix.block[::-1], size)[::-1] if dim else shard_block(matrix.block, size))


def zeros(like: Scaled, rows: int, columns: int) -> Scaled:
    block = shard_block(like.block, rows)
    codes = like.codes.new_zeros((rows, columns), dtype=torch.uint8).view(like.codes.dtype)
    return Scaled(codes, like.scale.new_full(grid(codes.shape, block), _one(like.scale)), block)


def clear(matrix: Scaled) -> None:
    matrix.codes.view(torch.uint8).zero_()
    matrix.scale.fill_(_one(matrix.scale))


def pad_rows(matrix: Scaled, rows: int) -> Scaled:
    codes, scale, block = refine(matrix, shard_block(matrix.block, rows))
    missing = block_count(rows, block[0]) - scale.shape[0]
    scale = torch.nn.functional.pad(scale, (0, 0, 0, missing), value=_one(scale)) if missing else scale
    return Scaled(pad_codes(codes, rows, codes.shape[1]), scale, block)


def _one(scale: Tensor) -> int:
    return 127 if scale.dtype == E8M0 else 1


def _along(dim: int, part: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * dim, part)


def _replace(block: Block, dim: int, extent: int) -> Block:
    return (*block[:dim], extent, *block[dim + 1 :])
