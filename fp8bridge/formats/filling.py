"""Putting a file's whole tensors into one rank's part of a model. It makes no collective."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge._torch.modules import own_parameters
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.errors import Error, warn
from fp8bridge.formats import conventions
from fp8bridge.formats.coded import Coded, Scaling
from fp8bridge.formats.state import listed
from fp8bridge.kernels.formats import MX, Scaled, scales_as
from fp8bridge.layers import storing
from fp8bridge.parallel import dtensors
from fp8bridge.tensor import blocks, stacks
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe
from fp8bridge.tensor.wrappers import WRAPPERS, is_fp8, repack, unpack
from fp8bridge.tensor.writes import quantize_like, quantize_rows

Place = tuple[nn.Module, str]


class Part(NamedTuple):
    """A tensor from a file, or one of its experts, and the indices in it that belong to this rank."""

    tensor: Tensor
    box: list[range]

    @staticmethod
    def of(whole: Tensor, target: Tensor) -> "Part":
        return Part(whole, dtensors.box(target))

    def own(self) -> Tensor:
        return self.tensor[tuple(slice(span.start, span.stop) for span in self.box)]


def keeps_codes(scaling: Scaling, scheme: Scheme) -> bool:
    """Whether a recipe is content with a file's codes. With float inputs, any blocks will do."""
    recipe = STORAGE.get(scheme.recipe)
    if recipe is None:
        return False
    if recipe.weight == MX:
        return scaling.is_mx
    return recipe.activation is None or recipe.weight.block == scaling.block or _is_static(scaling, scheme)


def _is_static(scaling: Scaling, scheme: Scheme) -> bool:
    return scaling.input_scale is not None and scheme.recipe == "tensorwise"


def check(found: Mapping[str, tuple[Scaling, Scheme]], where: object) -> None:
    """Of the weights that are FP8 in both the file and the model, before anything changes."""
    for name, (scaling, scheme) in found.items():
        if _is_static(scaling, scheme) and scheme.backend != adapters.DEFAULT:
            raise Error(
                f"{name} in {where} has a static input scale, which backend='{scheme.backend}' cannot take from a "
                f"file. Use backend='{adapters.DEFAULT}', or leave recipe unset."
            )
    if again := {name: pair for name, pair in found.items() if not keeps_codes(*pair)}:
        scaling, scheme = next(iter(again.values()))
        warn(
            f"{where} has a scale for each block of {conventions.describe(scaling.block)}, so recipe='{scheme.recipe}' "
            f"rounds {listed(again)} a second time. Leave recipe unset to keep the file's values."
        )


class Filler:
    def __init__(self, model: nn.Module) -> None:
        self.weights = storing.Weights(model)
        self.reserved: dict[Place, Tensor] = {}

    def reserve(self, place: Place, device: Any) -> None:
        """Allocates a weight's codes ahead. Made between the temporaries of reading, they would fragment the heap."""
        codes = unpack(dtensors.local_part(own_parameters(place[0])[place[1]])).codes
        self.reserved[place] = torch.empty_like(codes, dtype=torch.uint8, device=device)

    def store(self, place: Place, parts: Iterable[Part], device: Any = None) -> None:
        """For a weight that the model has in FP8. One on the meta device gets memory on `device`."""
        target = own_parameters(place[0])[place[1]]
        local, scheme = dtensors.local_part(target).detach(), adapters.existing_scheme(*place)
        device, own = device if local.is_meta else local.device, unpack(local)
        done, start = list[Scaled](), 0
        for part in parts:
            matrix, recipe = _stored(part, target, scheme, device)
            is_alike = matrix.form() == own.form() and (type(local) is not Fp8Tensor or recipe == local.recipe)
            if is_alike and matrix.codes.shape == own.codes.shape and not own.codes.is_meta:  # all in one part
                local.copy_(repack(matrix, local, shape=local.shape))
                return
            if place not in self.reserved:
                self.reserve(place, device)
            # A copy, so that nothing stays mapped from the file, with the bytes lying as the kernels want them.
            self.reserved[place][start : start + len(matrix.codes)].copy_(matrix.codes.view(torch.uint8))
            done.append(Scaled(matrix.codes.to("meta"), matrix.scale.to(device), matrix.block))
            start += len(matrix.codes)
        _, scale, block = blocks.join(done, 0) if len(done) > 1 else done[0]
        codes = self.reserved.pop(place).view(done[0].codes.dtype)
        new = Scaled(codes, scale.clone(memory_format=torch.contiguous_format), block)
        stored, is_alike = repack(new, local, shape=local.shape), new.form() == own.form()
        if type(stored) is Fp8Tensor:
            is_alike, stored.recipe = is_alike and recipe == stored.recipe, recipe
        if is_alike and not local.is_meta:
            local.copy_(stored)
        else:
            self.weights.replace(*place, dtensors.with_local(target, stored))

    def put(self, place: Place, whole: Tensor, device: Any) -> None:
        """For a weight on the meta device, FP8 or float."""
        target = own_parameters(place[0])[place[1]]
        if is_fp8(local := dtensors.local_part(target)):
            return self.store(place, [Part.of(whole, target)], device)
        floats = dtensors.with_local(target, torch.empty(local.shape, dtype=local.dtype, device=device))
        copy_floats(floats, [Part.of(whole, target)])
        self.weights.replace(*place, floats)

    def make_float(self, place: Place) -> None:
        """Without values. The weight stays frozen."""
        target = own_parameters(place[0])[place[1]]
        if is_fp8(local := dtensors.local_part(target)):
            floats = torch.empty(local.shape, dtype=local.dtype, device=local.device)
            self.weights.replace(*place, dtensors.with_local(target, floats))


def copy_floats(target: Tensor, parts: Iterable[Part]) -> None:
    """A float tensor is mapped from its file, so only the part that is used takes up memory."""
    local, start = dtensors.local_part(target).detach(), 0
    for own in map(Part.own, parts):
        place = local if own.shape == local.shape else local[start : (start := start + len(own))]
        place.copy_(own.to(local.device, local.dtype) if isinstance(own, Coded) else own)


def _stored(part: Part, target: Tensor, scheme: Scheme | None, device: Any) -> tuple[Scaled, StorageRecipe]:
    local, coded = dtensors.local_part(target), part.tensor
    recipe = WRAPPERS[type(local)].recipe(local)._replace(input_scale=None)
    if not isinstance(coded, Coded) or scheme is None or not keeps_codes(coded.scaling, scheme):
        return _quantized(part, target, device), recipe
    cast = recipe.weight
    if type(local) is Fp8Tensor:  # it takes either kind of scale, and may have had the other from an earlier file
        cast = MX if coded.scaling.is_mx else STORAGE[scheme.recipe].weight
    cast = cast._replace(block=coded.scaling.block, dtype=coded.codes.dtype)
    static = coded.scaling.input_scale if _is_static(coded.scaling, scheme) else None
    codes, scale, block = _own_codes(coded, part.box, target).matrix(stacks.is_stack(local))
    return Scaled(codes, scales_as(scale, cast.scale_dtype), block), StorageRecipe(cast, recipe.activation, static)


def _own_codes(coded: Coded, box: list[range], target: Tensor) -> Coded:
    """In blocks that no rank's shard cuts, because all must gather the same number of scales."""
    coded = coded.refined([size and math.gcd(size, dtensors.grain(target, d)) for d, size in enumerate(coded.block)])
    for dim, span in enumerate(box):
        coded = coded.cut(dim, span)
    return coded


def _quantized(part: Part, target: Tensor, device: Any) -> Scaled:
    """From the file's own dtype, in which an update may be finer than the model's dtype can hold."""
    local, own = dtensors.local_part(target).detach(), part.own()
    dtype = local.dtype if isinstance(own, Coded) else None
    if stacks.is_stack(local):
        return unpack(quantize_like(own.to(device, dtype), local))
    is_some_rows = 0 < own.numel() < target.numel() and own.shape[1:] == target.shape[1:] and dtype is None
    if is_some_rows and (rows := quantize_rows(part.tensor, part.box[0], local, device)):
        return rows
    whole = quantize_like(part.tensor.to(device, dtype), local)
    return unpack(dtensors.local_part(dtensors.shard_like(whole, target)))
