"""Cutting and joining scaled matrices without changing a value.

Where a cut or a joint misses a block boundary, the block is refined by repeating its scale: (128, 128) may become
(1, 128). WHOLE is zero, so the greatest common divisor of two extents is always the coarsest one that fits both.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8bridge.kernels.formats import E8M0, WHOLE, Block, Scaled, block_count, pad_codes


def refine(matrix: Scaled, block: Block) -> Scaled:
    """`block` must divide the matrix's own."""
    scale = matrix.scale
    for dim, (old, new) in enumerate(zip(matrix.block, block, strict=True)):
        if old != new:
            count = block_count(matrix.codes.shape[dim], new)
            scale = scale.repeat_interleave(count if old == WHOLE else old // new, dim).narrow(dim, 0, count)
    return Scaled(matrix.codes, scale, block)


def coarsen(matrix: Scaled, block: Block) -> Scaled | None:
    """The way back from `refine`. None if the scales differ within one of the larger blocks."""
    if not all(math.gcd(new, old) == old for old, new in zip(matrix.block, block, strict=True)):
        return refine(matrix, block) if can_refine(matrix, block) else None
    down, across = (
        new // old if new else size for old, new, size in zip(matrix.block, block, matrix.scale.shape, strict=True)
    )
    coarse = Scaled(matrix.codes, matrix.scale[::down, ::across].contiguous(), block)
    return coarse if refine(coarse, matrix.block).scale.equal(matrix.scale) else None


def can_refine(matrix: Scaled, block: Block) -> bool:
    return all(math.gcd(old, new) == new for old, new in zip(matrix.block, block, strict=True))


def cut(matrix: Scaled, dim: int, start: int, stop: int, step: int = 1) -> Scaled:
    """The codes are a view. So are the scales, unless they had to be refined."""
    codes = matrix.codes[_along(dim, slice(start, stop, step))]
    if matrix.block[dim] == WHOLE:
        return matrix._replace(codes=codes)
    extent = math.gcd(matrix.block[dim], start) if step == 1 else 1
    _, scale, block = refine(matrix, _replace(matrix.block, dim, extent))
    return Scaled(codes, scale[_along(dim, slice(start // extent, block_count(stop, extent), step))], block)


def join(parts: Sequence[Scaled], dim: int) -> Scaled:
    along = math.gcd(*(part.block[dim] for part in parts), *(part.codes.shape[dim] for part in parts[:-1]))
    across = math.gcd(*(part.block[1 - dim] for part in parts))
    block = _replace((across, across), dim, along)
    codes = torch.cat([part.codes.view(torch.uint8) for part in parts], dim).view(parts[0].codes.dtype)
    return Scaled(codes, torch.cat([refine(part, block).scale for part in parts], dim), block)


def pick_rows(matrix: Scaled, indices: Tensor) -> Scaled:
    codes = matrix.codes.view(torch.uint8).index_select(0, indices).view(matrix.codes.dtype)
    if matrix.block[0] == WHOLE:
        return matrix._replace(codes=codes)
    return Scaled(codes, matrix.scale.index_select(0, indices // matrix.block[0]), (1, matrix.block[1]))


def shard_block(block: Block, rows: int) -> Block:
    """The block that fits any shard that starts at a multiple of `rows`."""
    return WHOLE if block[0] == WHOLE else math.gcd(block[0], rows), block[1]


def for_chunks(matrix: Scaled, dim: int, size: int) -> Scaled:
    """Refined so that no chunk of `size` along `dim` cuts a block."""
    return refine(matrix, shard_block(matrix.block[::-1], size)[::-1] if dim else shard_block(matrix.block, size))


def zeros(like: Scaled, rows: int, columns: int) -> Scaled:
    block = shard_block(like.block, rows)
    codes = like.codes.new_zeros((rows, columns), dtype=torch.uint8).view(like.codes.dtype)
    counts = (block_count(rows, block[0]), block_count(columns, block[1]))
    return Scaled(codes, like.scale.new_full(counts, _one(like.scale)), block)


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
    return (slice(None), part) if dim else (part,)


def _replace(block: Block, dim: int, extent: int) -> Block:
    return (block[0], extent) if dim else (extent, block[1])
