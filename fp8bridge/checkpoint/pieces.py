"""Putting one rank's part of a tensor together from the pieces that other ranks have saved."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8bridge.formats import files
from fp8bridge.kernels.formats import BLOCK_WIDTH, WHOLE, Block, Scaled, block_count
from fp8bridge.parallel import dtensors
from fp8bridge.tensor import blocks

Entry = dict[str, Any]
SCALE = ":scale"  # ends the key of a piece's scales


def dtype_of(entry: Entry) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, entry["dtype"])
    return dtype


def fill(target: Tensor, box: list[range], folder: Path, name: str, entry: Entry) -> Tensor:
    """torch's checkpoint planner works out which parts of which pieces overlap the box."""
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    def chunk(offset: Any, shape: Any) -> Any:
        return metadata.ChunkStorageMetadata(torch.Size(offset), torch.Size(shape))

    saved = [chunk(piece["offset"], piece["shape"]) for piece in entry["pieces"]]
    whole = metadata.TensorStorageMetadata(metadata.TensorProperties(), torch.Size(entry["shape"]), saved)
    mine = chunk([span.start for span in box], map(len, box))
    for item in create_read_items_for_chunk_list(name, whole, [mine]) if target.numel() else ():
        source, destination = (
            tuple(slice(start, start + length) for start, length in zip(starts, item.lengths, strict=True))
            for starts in (item.storage_offsets, item.dest_offsets)
        )
        target[destination].copy_(files.read(folder / entry["pieces"][item.storage_index.index]["file"], name, source))
    return target


def scales(folder: Path, name: str, entry: Entry, like: Tensor, block: Block) -> tuple[Tensor, Block]:
    """For this rank's part of `like`: in `block`, unless the saved scales are finer than that."""
    grid, wanted = _all_scales(folder, name, entry), list(block)
    scale = grid.scale
    rows, *columns = dtensors.box(like)
    for dim, span in enumerate([rows, columns[0] if len(columns) == 1 else range(grid.codes.shape[1])]):
        if grid.block[dim] != WHOLE:
            wanted[dim] = math.gcd(block[dim], grid.block[dim], dtensors.grain(like, dim))
        corners = span.start + torch.arange(block_count(len(span), wanted[dim])) * wanted[dim]
        scale = scale.index_select(dim, corners // grid.block[dim] if grid.block[dim] else corners * 0)
    return scale, (wanted[0], wanted[1])


def _as_matrix(shape: list[int]) -> tuple[int, int]:
    """Blocks are counted in the matrix that has a row for each index of the first dimension."""
    return shape[0], math.prod(shape[1:])


def _all_scales(folder: Path, name: str, entry: Entry) -> Scaled:
    """In the largest blocks that lose nothing. Every rank reads them all, and so arrives at the same blocks."""
    pieces, shape = entry["pieces"], _as_matrix(entry["shape"])
    height, width = (math.gcd(*(p[key][dim] for p in pieces for key in ("block", "offset"))) for dim in range(2))
    scale = torch.empty(block_count(shape[0], height), block_count(shape[1], width))
    for piece in pieces:
        saved = files.read(folder / piece["file"], name + SCALE)
        part = blocks.refine(
            Scaled(torch.empty(_as_matrix(piece["shape"]), device="meta"), saved, piece["block"]), (height, width)
        ).scale
        top, left = piece["offset"][0] // (height or 1), piece["offset"][1] // (width or 1)
        scale[top : top + part.shape[0], left : left + part.shape[1]] = part
    grid = Scaled(torch.empty(shape, device="meta"), scale, (height, width))
    for extent in (BLOCK_WIDTH, WHOLE):
        for dim in (dim for dim in range(2) if grid.block[dim] != WHOLE and extent % grid.block[dim] == 0):
            grid = blocks.coarsen(grid, (grid.block[0], extent) if dim else (extent, grid.block[1])) or grid
    return grid
