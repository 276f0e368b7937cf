"""A stored weight's scales, for one rank's part of it, from only the pieces that hold that part."""

import math
from typing import Any

import torch
from torch import Tensor

from fp8bridge.checkpoint.layouts import Box
from fp8bridge.checkpoint.pieces import Piece
from fp8bridge.kernels.formats import MX, WHOLE, Block, Cast, Scaled, block_count, scales_as
from fp8bridge.parallel import dtensors
from fp8bridge.tensor import blocks, stacks
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe, name_of


def needed_block(found: list[Piece], target: Tensor, own: Block) -> Block:
    """The target's own block, or a finer one where the saved scales differ within that."""
    box = dtensors.box(target)
    fine = list(own)
    for piece in found:
        for dim, (theirs, ours) in enumerate(zip(_as_matrix(piece.box, target), _as_matrix(box, target), strict=True)):
            extent, shift = (piece.block or ())[dim], theirs.start - ours.start
            fine[dim] = math.gcd(fine[dim], extent, shift if extent else max(shift, 0))
    grid = assemble(found, target, (fine[0], fine[1]))
    for dim in (dim for dim in range(2) if fine[dim] != own[dim]):
        coarser = blocks.in_blocks(grid, (fine[0], own[1]) if dim else (own[0], fine[1]))
        grid, fine[dim] = (coarser, own[dim]) if coarser else (grid, fine[dim])
    grains = (dtensors.grain(target, 0) * _rows_per_index(target), dtensors.grain(target, 1))
    rows, columns = (own[d] if fine[d] == own[d] else math.gcd(fine[d], grains[d]) for d in range(2))
    return rows, columns


def scalings(weights: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Of the stored weights that have another block than their recipe's name says, or a static input scale."""
    found = {
        name: local.recipe for name, each in weights.items() if type(local := dtensors.local_part(each)) is Fp8Tensor
    }
    return {
        name: {"block": each.weight.block, "input_scale": each.input_scale} | ({"mx": True} if each.is_mx else {})
        for name, each in found.items()
        if each.input_scale is not None or each.weight.block != STORAGE.get(name_of(each), each).weight.block
    }


def recipe_for(local: Fp8Tensor, scaling: dict[str, Any] | None) -> StorageRecipe:
    """What `scalings` has saved, in place of what the weight has."""
    if scaling is None:
        return local.recipe._replace(weight=_plain_cast(local), input_scale=None)
    cast = (MX if scaling.get("mx") else _plain_cast(local))._replace(block=(scaling["block"][0], scaling["block"][1]))
    return local.recipe._replace(weight=cast, input_scale=scaling["input_scale"])


def _plain_cast(local: Fp8Tensor) -> Cast:
    """Without the rule that it may have from an MXFP8 file."""
    return (STORAGE.get(name_of(local.recipe), local.recipe) if local.recipe.is_mx else local.recipe).weight


def coarsest_block(target: Tensor) -> Block:
    return (target.shape[1] if stacks.is_stack(dtensors.local_part(target)) else WHOLE), WHOLE


def assemble(found: list[Piece], target: Tensor, block: Block) -> Scaled:
    """Each block gets the scale of its first element. The codes are on the meta device."""
    spans = _as_matrix(dtensors.box(target), target)
    scale = torch.ones(
        [block_count(len(span), extent) for span, extent in zip(spans, block, strict=True)], device="cpu"
    )
    for piece in found:
        part, place, theirs = scales_as(piece.scales(), torch.float32), [], _as_matrix(piece.box, target)
        extents: Any = piece.block
        if part.shape != tuple(block_count(len(span), extent) for span, extent in zip(theirs, extents, strict=True)):
            raise piece.file.damaged(f"the scales of {piece.name} do not fit its blocks")
        for dim in range(2):
            corners = spans[dim][:: block[dim] or len(spans[dim])]
            first, stop = (
                len(range(corners.start, min(end, corners.stop), corners.step))
                for end in (theirs[dim].start, theirs[dim].stop)
            )
            place.append(slice(first, stop))
            within = torch.arange(first, stop, device="cpu") * corners.step + corners.start - theirs[dim].start
            part = part.index_select(dim, within // extents[dim] if extents[dim] else within * 0)
        scale[tuple(place)] = part
    return Scaled(torch.empty(list(map(len, spans)), device="meta"), scale, block)


def _as_matrix(box: Box, target: Tensor) -> Box:
    """Blocks are counted in the matrix that has a row for each index of the first dimension, or an expert's rows."""
    rows = _rows_per_index(target)
    columns = range(math.prod(map(len, box[1:])) // rows)
    return box if len(box) == 2 else [range(box[0].start * rows, box[0].stop * rows), columns]


def _rows_per_index(target: Tensor) -> int:
    return target.shape[1] if stacks.is_stack(dtensors.local_part(target)) else 1
