"""Reading a model's own tensors from a checkpoint: first only to check them, and then into the model.

A rank reads a stored weight's scales from only the pieces that hold its part.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fp8bridge import adapters
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_buffers
from fp8bridge.adapters.protocol import MASK
from fp8bridge.checkpoint.companions import Companions
from fp8bridge.checkpoint.pieces import Box, Checkpoint, Piece
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import (
    FLOAT_DTYPES,
    MX,
    WHOLE,
    Block,
    Cast,
    Scaled,
    block_count,
    has_nan_codes,
    is_finite,
    scales_as,
)
from fp8bridge.layers import kinds, storing
from fp8bridge.parallel import dtensors, meshes
from fp8bridge.planning import dithering, static_scales
from fp8bridge.planning.state import State
from fp8bridge.tensor import blocks, stacks
from fp8bridge.tensor.dither import ForwardCast
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe, name_of
from fp8bridge.tensor.wrappers import is_fp8, repack, unpack
from fp8bridge.tensor.writes import quantize_like


class Weights:
    def __init__(self, checkpoint: Checkpoint, state: State) -> None:
        self.checkpoint, self.state, self.ties = checkpoint, state, checkpoint.content["ties"]
        self.scalings = checkpoint.content.get("scalings", {})
        self.casts = {name: _forward_cast(*each) for name, each in checkpoint.content.get("weight_casts", {}).items()}
        # Older checkpoints say nothing of the scales of the weights that they leave out.
        self.has_all_scalings = "weight_casts" in checkpoint.content
        self.saved = set(checkpoint.content["model"])
        self.calibrated = {name for name in self.saved | state.tensors.keys() if state.is_calibrated(name)}

    def _targets(self) -> list[tuple[str, str, Tensor]]:
        """Each tensor's name, its key in the checkpoint, and itself."""
        left_out = self.calibrated | self.state.ties.keys() | set(self.checkpoint.content.get("left_out", ()))
        return [(n, self.ties.get(n, n), each) for n, each in self.state.tensors.items() if n not in left_out]

    def _mask(self, name: str) -> str | None:
        """One that the checkpoint has and the model has not, so that it is applied as the weight is read."""
        mask = name.removesuffix("weight") + MASK
        return mask if name.endswith("weight") and mask in self.saved and mask not in self.state.tensors else None

    def check(self, companions: Companions) -> dict[str, Block]:
        """Returns the stored weights whose saved scales need other blocks than they have."""
        for name in self.calibrated & self.saved:
            companions.check(name)
        for name in self.checkpoint.content.get("left_out", ()):
            if is_fp8(local := dtensors.local_part(self.state.tensors[name])):  # else it is about to be stored
                _check_takes_scaling(name, self.scalings.get(name), local)
        finer: dict[str, Block] = {}
        for name, key, target in self._targets():
            box, local = dtensors.box(target), dtensors.local_part(target)
            found, is_stored = self.checkpoint.pieces(key, box), self.checkpoint.dtype(key).itemsize == 1
            for piece in found:
                values = piece.values()
                if values.dtype != self.checkpoint.dtype(key):
                    raise piece.file.damaged(f"its {key} is {values.dtype}, and {self.checkpoint.path} lists another")
                if piece.block and not is_fp8(local):  # it is about to be stored
                    piece.scales()
                if piece.block and has_nan_codes(values):
                    raise piece.file.damaged(f"{key} holds a NaN code, which the kernels would read as a number")
                if (
                    is_fp8(local)
                    and not is_stored
                    and not is_finite(values, local.dtype if local.dtype in FLOAT_DTYPES else None)
                ):
                    raise Error(f"{key} in {piece.file.path} holds NaN or inf. Load a checkpoint from before that.")
            for piece in self.checkpoint.pieces(mask, box) if (mask := self._mask(name)) else ():
                piece.values()
            if is_fp8(local) and is_stored:
                scaling = self.scalings.get(key)
                _check_takes_scaling(key, scaling, local)
                own = coarsest_block(target) if scaling else unpack(local).block
                block = needed_block(found, target, own)
                finer |= {name: block} if scaling or block != own else {}
        return finer

    def read(self, companions: Companions, finer: dict[str, Block]) -> None:
        state = self.state
        for name in self.calibrated:
            own_buffers(state.owner(name)).pop(key := name.rpartition(".")[2], None)
            if name in self.saved:
                device = _device_near(state, name) if state.mesh is None else meshes.device_of(state.mesh)
                state.owner(name).register_buffer(key, companions.read(name).to(device))
        if self.calibrated:
            state.refresh()
        replaced, holders = {}, storing.Replacer(state.model)
        for name, key, target in self._targets():
            local = dtensors.local_part(target).detach()
            if not is_fp8(local):
                self._read_floats(local, name, key, target)
            elif self.checkpoint.dtype(key).itemsize > 1:
                self._quantize(local, name, key, target)
            elif (stored := self._read_stored(local, key, target, finer.get(name))) is not local:
                weight = dtensors.with_local(target, stored)
                replaced[id(target)] = holders.replace(state.owner(name), name.rpartition(".")[2], weight)
        left_out = (name for name in self.checkpoint.content.get("left_out", ()) if self.has_all_scalings)
        scales = {state.place(name): self.scalings.get(name, {}).get("input_scale") for name in left_out}
        static_scales.set_scales(state.model, scales)
        state.raw = {key: replaced.get(id(value), value) for key, value in state.raw.items()}

    def _read_floats(self, floats: Tensor, name: str, key: str, target: Tensor) -> Tensor:
        self.checkpoint.fill(floats, key, box := dtensors.box(target))
        if mask := self._mask(name):
            floats.masked_fill_(~self.checkpoint.fill(torch.empty_like(floats, dtype=torch.bool), mask, box), 0)
        return floats

    def _quantize(self, local: Tensor, name: str, key: str, target: Tensor) -> None:
        """With the scales that one process would give it, which takes a collective."""
        floats = self._read_floats(
            torch.empty(local.shape, dtype=self.checkpoint.dtype(key), device=local.device), name, key, target
        )
        module, parameter = self.state.place(name)
        if (trained := self.casts.get(key)) is not None:
            trained = trained._replace(is_transposed=kinds.claimed(module)[parameter].is_transposed)
        quantize = functools.partial(quantize_like, part=local, trained=trained)
        stored = dtensors.through_whole(dtensors.with_local(target, floats), quantize)
        local.copy_(dtensors.local_part(stored))

    def _read_stored(self, local: Tensor, key: str, target: Tensor, finer: Block | None) -> Tensor:
        """In place, unless it was saved in another form: scaled shard by shard, say, after an adapter was merged."""
        (codes, scale, block), box, dtype = unpack(local), dtensors.box(target), self.checkpoint.dtype(key)
        saved = assemble(self.checkpoint.pieces(key, box), target, finer or block)
        recipe = recipe_for(local, self.scalings.get(key)) if type(local) is Fp8Tensor else None
        saved = saved._replace(scale=scales_as(saved.scale, recipe.weight.scale_dtype if recipe else scale.dtype))
        has_same_form = (saved.block, dtype, saved.scale.dtype) == (block, codes.dtype, scale.dtype)
        has_same_form &= recipe == getattr(local, "recipe", None)
        codes = codes if has_same_form else torch.empty_like(codes, dtype=dtype)
        self.checkpoint.fill(codes.view(local.shape), key, box)
        if not has_same_form:
            stored = repack(Scaled(codes, saved.scale.to(scale.device), saved.block), local, shape=local.shape)
            if recipe and type(stored) is Fp8Tensor:
                stored.shared_recipe = [recipe]
            return stored
        scale.copy_(saved.scale)
        return local


def _check_takes_scaling(key: str, scaling: dict[str, Any] | None, local: Tensor) -> None:
    if scaling and (scaling["input_scale"] or scaling.get("input_bound")) and type(local) is not Fp8Tensor:
        raise Error(f"{key} has a static input scale or bound. Prepare it with backend='{adapters.DEFAULT}'.")


def weight_casts(state: State) -> dict[str, list[Any]]:
    """Returns how each weight that trains in FP8 is rounded, as JSON can hold it."""
    held, found = fsdp.records(state.model), {}
    for name, each in state.tensors.items():
        is_matrix = each.dim() > 1 and name.rpartition(".")[0] in state.schemes
        if is_matrix and (forward := dithering.forward_cast(*state.place(name), held)):
            block, dtype, *numbers = forward.cast
            names = [each and str(each).removeprefix("torch.") for each in (dtype, forward.dtype)]
            found[name] = [block, *names, *numbers, forward.dithers]
    return found


def _forward_cast(
    block: list[int], codes: str, dtype: str | None, rule: int, least: float, dithers: bool
) -> ForwardCast:
    cast = Cast(tuple(block), getattr(torch, codes), rule, least)
    return ForwardCast(cast, dithers, getattr(torch, dtype) if dtype else None)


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
    """Of the stored weights that have another block than their recipe's name says, or a file's rule for their input."""
    found = {}
    for name, weight in weights.items():
        if type(local := dtensors.local_part(weight)) is Fp8Tensor:
            cast, _, scale, bound, _ = recipe = local.recipe
            if scale or bound or cast.block != STORAGE.get(name_of(recipe), recipe).weight.block:
                found[name] = {"block": cast.block, "input_scale": scale, "input_bound": bound, "mx": recipe.is_mx}
                found[name]["float_inputs"] = recipe.activation is None
    return found


def recipe_for(local: Fp8Tensor, scaling: dict[str, Any] | None) -> StorageRecipe:
    """What `scalings` has saved, in place of what the weight has."""
    if scaling is None:
        return local.recipe._replace(weight=_plain_cast(local), input_scale=None, input_bound=None)
    activation = None if scaling.get("float_inputs") else local.recipe.activation
    cast = (MX if scaling.get("mx") else _plain_cast(local))._replace(block=(scaling["block"][0], scaling["block"][1]))
    inputs = scaling["input_scale"], scaling.get("input_bound")
    return StorageRecipe(cast, activation, *inputs, local.recipe.fp8_gradients)


def _plain_cast(local: Fp8Tensor) -> Cast:
    """Without the rule that it may have from an MXFP8 file."""
    return (STORAGE.get(name_of(local.recipe), local.recipe) if local.recipe.is_mx else local.recipe).weight


def coarsest_block(target: Tensor) -> Block:
    return (target.shape[1] if stacks.is_stack(dtensors.local_part(target)) else WHOLE), WHOLE


def assemble(found: list[Piece], target: Tensor, block: Block) -> Scaled:
    """Each block gets the scale of its first element. The codes are on the meta device."""
    spans = _as_matrix(dtensors.box(target), target)
    counts = [block_count(len(span), extent) for span, extent in zip(spans, block, strict=True)]
    scale = torch.ones(counts, dtype=torch.float32, device="cpu")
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


def _device_near(state: State, name: str) -> torch.device:
    """Returns the device of the nearest weight around a tensor, since a model may be spread over several."""
    path = name.split(".")
    around = (state.modules.get(".".join(path[:length])) for length in reversed(range(len(path))))
    weights = (each for module in around if module is not None for each in module.parameters())
    return next((each.device for each in weights if not each.is_meta), torch.device("cpu"))
