"""Our own convention for a state dict that goes straight to safetensors: scales beside the codes, and a header."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.formats.conventions.protocol import Convention, Unpacked, blocks_for
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.kernels.scaling import Block, Cast, Scaled, check_codes, grid, scales_as
from fp8bridge.tensor import blocks
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.wrappers import WRAPPERS

HEADER = "fp8bridge_weights"


class SavedTensors(Convention):
    def unpack(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Unpacked:
        return {key: (key, tuple(note["layout"])) for key, note in notes(header).items() if key in tensors}


def notes(header: Mapping[str, str]) -> dict[str, Any]:
    """Returns the header's note on each FP8 weight of a file."""
    found: dict[str, Any] = json.loads(header.get(HEADER, "{}"))
    return found


def taken_apart(key: str, weight: Tensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the plain tensors that a file holds for an FP8 weight, and the header's note on them."""
    recipe = WRAPPERS[type(weight)].recipe(weight)
    parts, layout = _in_recipes_blocks(FileFp8Tensor.of(weight, recipe).parts, recipe.weight.block)
    scale = scales_as(parts.scale, recipe.weight.scale_dtype).clone(memory_format=torch.contiguous_format)
    tensors = {key: parts.codes.contiguous(), f"{key}_scale": scale}
    if recipe.input_scale is not None:
        tensors[f"{key}_input_scale"] = torch.tensor([recipe.input_scale], dtype=torch.float32)
    note = {"block": parts.block, "layout": layout, "dtype": weight.dtype, "recipe": recipe, "keys": list(tensors)}
    return tensors, note


def _in_recipes_blocks(parts: Scaled, layout: Block) -> tuple[Scaled, Block]:
    """Returns a weight in its recipe's blocks, and the block of each matrix.

    If a write has scaled it in parts, it keeps its own blocks.
    """
    for block in blocks_for(parts.codes.dim(), layout):
        if (exact := blocks.in_blocks(parts, block)) is not None:
            return exact, layout
    return parts, parts.block[:2] if parts.codes.dim() > 3 else parts.block[-2:]


def put_together(tensors: list[Tensor], note: dict[str, Any], what: str) -> Fp8Tensor:
    """Builds an FP8 weight from the tensors that the note's `keys` name."""
    (codes, scale, *_), block = tensors, tuple(note["block"])
    if scale.shape != grid(codes.shape, block):
        raise Error(f"The scales of {what} do not fit its codes. Save the file again.")
    weight, activation, *numbers = note["recipe"]
    recipe = StorageRecipe(_cast(*weight), activation and _cast(*activation), *numbers)
    matrix = blocks.as_matrix(Scaled(codes, scale, block), codes.dim() == 3)
    check_codes(matrix, what)
    return Fp8Tensor(matrix, recipe, _dtype(note["dtype"]), codes.shape)


def header(found: Mapping[str, Any]) -> dict[str, str]:
    return {HEADER: json.dumps(found, default=str)} if found else {}


def _cast(block: list[int], dtype: str, rule: int, least_amax: float) -> Cast:
    return Cast(tuple(block), _dtype(dtype), rule, least_amax)


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype
