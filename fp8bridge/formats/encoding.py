"""One weight of a model as a file's codes and scales: those that the model multiplies by."""

from typing import Any

import torch
from torch import Tensor

from fp8bridge import adapters
from fp8bridge.adapters import native
from fp8bridge.errors import Error
from fp8bridge.formats.coded import Coded, Scaling, grid
from fp8bridge.formats.serving_formats import Served
from fp8bridge.formats.state import State
from fp8bridge.kernels.formats import (
    E4M3,
    E8M0,
    PER_GROUP,
    PER_ROW,
    PER_TENSOR,
    PER_TILE,
    POWER_OF_TWO,
    RECIPROCAL,
    Cast,
    scales_as,
)
from fp8bridge.layers import kinds
from fp8bridge.parallel import dtensors
from fp8bridge.tensor import rounding, stacks
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE
from fp8bridge.tensor.wrappers import is_fp8, unpack


class Weight:
    """One that runs in FP8, stored or in training."""

    def __init__(self, state: State, name: str) -> None:
        self.name, self.module, self.parameter = name, state.owner(name), name.rpartition(".")[2]
        scheme: Any = adapters.existing_scheme(self.module, self.parameter)
        self.kind, adapter = kinds.claimed(self.module)[self.parameter], adapters.load(scheme.backend)
        self.is_transposed = getattr(self.kind, "is_transposed", False) or bool(self.kind.matrix_dim(0))
        self.shape, local = state.tensors[name].shape, dtensors.local_part(state.tensors[name])
        self.amaxes, recipe = adapter.fixed_amaxes(self.module, self.parameter), adapter.served_recipe(scheme)
        self.cast = self._cast(local, recipe)
        input_scale = native.input_scales(self.module).get(self.parameter)
        if "input" in self.amaxes and recipe == "tensorwise":
            input_scale = float(self.amaxes["input"].float().clamp(min=self.cast.least_amax) / torch.finfo(E4M3).max)
        self.scaling = Scaling(self.cast.block, input_scale, self.cast.scale_dtype == E8M0)
        self.served = Served(self.cast.block, recipe, input_scale is not None)

    def _cast(self, local: Tensor, recipe: str) -> Cast:
        """The blocks are the recipe's, however sharding has cut them since."""
        cast = STORAGE.get(recipe, STORAGE["weight_only"]).weight
        if type(local) is Fp8Tensor and (
            recipe != "weight_only" or local.recipe.weight.block not in (PER_ROW, PER_TENSOR)
        ):
            return local.recipe.weight
        if is_fp8(local) and recipe == "weight_only" and unpack(local).block == PER_GROUP:
            return Cast(PER_GROUP, unpack(local).codes.dtype)  # from an MXFP8 file, in a class that has float scales
        if is_fp8(local):
            is_tiled = (
                recipe == "weight_only"
                and unpack(local).block[not self.is_transposed] > 1
                and type(local) is not Fp8Tensor
            )
            return cast._replace(block=PER_TILE if is_tiled else cast.block, dtype=unpack(local).codes.dtype)
        own = getattr(self.module, "fp8_recipe", None) and self.module.fp8_recipe.output.b
        return own if own and (own.block, own.dtype) == (cast.block, cast.dtype) else cast

    def _cast_for(self, matrix: Tensor) -> Cast:
        """Training may round scales to powers of two. A weight that came from an FP8 file keeps that file's grid."""
        if self.cast.rule != POWER_OF_TWO:
            return self.cast
        casts = (self.cast, self.cast._replace(rule=RECIPROCAL))
        return max(casts, key=lambda cast: rounding.closeness(matrix, cast, matrix.dtype))

    def _lying(self) -> tuple[int, ...]:
        block = self.cast.block[::-1] if self.is_transposed else self.cast.block
        return (1, *block) if self.kind.is_stack else block

    def on_meta(self) -> Coded:
        """For a linear layer or a stack."""
        codes = torch.empty(self.shape, dtype=self.cast.dtype, device="meta")
        return Coded(codes, torch.empty(grid(self.shape, self._lying()), device="meta"), self._lying(), self.scaling)

    def coded(self, whole: Tensor) -> Coded:
        if is_fp8(whole):
            coded = Coded.of(whole, self.scaling)
        elif self.kind.is_stack:
            matrix = stacks.quantize(
                whole, self._cast_for(whole[0].t() if self.is_transposed else whole[0]), self.is_transposed
            )
            coded = Coded.of(Fp8Tensor(matrix, shape=whole.shape), self.scaling)
        elif "weight" in self.amaxes:
            amax = self.amaxes["weight"].to(whole.device, torch.float32).reshape(-1, 1)
            coded = Coded(*rounding.quantize(whole, self.cast, amax=amax), self.scaling)
        else:
            coded = Coded(*rounding.quantize(whole, self._cast_for(whole)), self.scaling)
        if not coded.scale.isfinite().all():
            layer = self.name.removesuffix(".weight")
            raise Error(f"The weight of {layer} holds NaN or inf. Export a checkpoint from before the run diverged.")
        return coded


def runs_in_fp8(state: State, name: str) -> bool:
    path, _, parameter = name.rpartition(".")
    if path not in state.modules or parameter not in kinds.claimed(state.modules[path]):
        return False
    scheme = adapters.existing_scheme(state.modules[path], parameter)
    # A state dict that the caller gives may have floats for a stored weight.
    return scheme is not None and (scheme.mode == "train" or is_fp8(dtensors.local_part(state.tensors[name])))


def entries(key: str, coded: Coded, scale_name: str) -> dict[str, Tensor]:
    """What a file holds for a weight. They are copies, because loaders refuse tensors that share memory."""
    layer, scale = key.removesuffix("weight"), coded.scale if any(coded.block) else coded.scale.reshape(1)
    scale = scales_as(scale, E8M0) if coded.scaling.is_mx else scale
    is_weight = key.rpartition(".")[2] == "weight"
    found = {key: coded.codes, layer + scale_name if is_weight else f"{key}_scale": scale}
    if coded.scaling.input_scale is not None:
        static = torch.tensor([coded.scaling.input_scale], dtype=torch.float32, device=scale.device)
        found[layer + "input_scale" if is_weight else f"{key}_input_scale"] = static
    return {name: each.clone(memory_format=torch.contiguous_format) for name, each in found.items()}
