"""A model's tensors as ComfyUI reads them: under the original names, with one scale for each layer or as MXFP8."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8bridge.engines import comfyui
from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats.conventions.comfyui import ComfyUi
from fp8bridge.formats.source.origin import Origin
from fp8bridge.formats.weight_conversions import SavedGroup
from fp8bridge.formats.write import configs, transformers_preview
from fp8bridge.formats.write.writer import FileWriter
from fp8bridge.kernels.scaling import MX, MX_WIDTH, PER_TENSOR, Cast, Scaled
from fp8bridge.layers import kinds
from fp8bridge.planning.state import State
from fp8bridge.tensor import blocks
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.wrappers import as_floats, is_fp8

_BLOCK_NUMBER = re.compile(r"(?<=blocks\.)\d+")


class ComfyWriter(FileWriter):
    def __init__(self, state: State, origin: Origin) -> None:
        super().__init__(state, ComfyUi(), origin)
        self.check_recipes(self.weights)
        self.groups = _under_original_names(state, self.groups)
        self.served = {group.keys[0]: recipe for group in self.groups if (recipe := self._recipe_of(group))}
        self.rounded_again: list[str] = []
        in_float = (name for group in self.groups if group.keys[0] not in self.served for name in group.names)
        reason = "ComfyUI reads FP8 only for linear layers, and for all or none of those that it joins"
        self.floats = {name: reason for name in in_float if name in self.weights}
        if self.floats:
            warn(f"{listed(self.floats)} will be float, with the same values: {reason}.")

    def _recipe_of(self, group: SavedGroup) -> StorageRecipe | None:
        if not all(name in self.weights and self.weights[name].kind is kinds.LINEAR for name in group.names):
            return None
        weights = [self.weights[name] for name in group.names]
        if all(each.recipe.is_mx and not any(size % MX_WIDTH for size in each.shape) for each in weights):
            return StorageRecipe(MX, weights[0].recipe.activation)
        static = [each.recipe.input_scale or 0.0 for each in weights]
        cast = Cast(PER_TENSOR, weights[0].cast.dtype)
        # ComfyUI measures no scale of an input. Where there is none, the input must stay float.
        return StorageRecipe(cast, Cast(PER_TENSOR), max(static)) if all(static) else StorageRecipe(cast, None)

    def encoded(self, group: SavedGroup, wholes: dict[str, Tensor], keys: Mapping[str, str] = {}) -> dict[str, Tensor]:
        (key,) = group.keys
        if (recipe := self.served.get(key)) is None:
            floats = {name: as_floats(each) for name, each in wholes.items()}
            return {key: self._as_saved(group, floats, {})[key].clone(memory_format=torch.contiguous_format)}
        if (parts := self._own_codes(group, wholes, recipe)) is None:
            self.rounded_again += [name.removesuffix(".weight") for name, each in wholes.items() if is_fp8(each)]
            floats = {name: as_floats(each.float()) for name, each in wholes.items()}
            parts = self.weights[group.names[0]].coded(self._as_saved(group, floats, {})[key], recipe.weight).parts
        self.input_scales.update((key, *group.names) if recipe.input_scale else ())
        return self.convention.encode(key, parts, recipe)

    def _own_codes(self, group: SavedGroup, wholes: dict[str, Tensor], recipe: StorageRecipe) -> Scaled | None:
        """Returns the codes that the model multiplies by, if the format can hold their scales."""
        coded = {name: self.weights[name].coded(each) for name, each in wholes.items()}
        joined: Any = self._as_saved(group, coded, {})[group.keys[0]]
        return blocks.in_blocks(joined.parts, recipe.weight.block)

    def _as_saved(self, group: SavedGroup, own: dict[str, Any], keys: Mapping[str, str]) -> dict[str, Tensor]:
        (key,), parts = group.keys, list(own.values())
        if group.is_converted and key.rpartition(".")[0] in comfyui.SWAPPED_HALVES:
            parts = list(reversed(parts[0].chunk(2)))
        return {key: torch.cat(parts) if len(parts) > 1 else parts[0]}

    def carried_tensors(self) -> Iterator[dict[str, Tensor]]:
        yield from super().carried_tensors()
        if self.rounded_again:
            warn(
                f"{listed(self.rounded_again)} is rounded to FP8 a second time, because ComfyUI has one scale for a "
                "layer, and for those that it joins. It holds recipe='mxfp8' exactly."
            )


def _under_original_names(state: State, groups: list[SavedGroup]) -> list[SavedGroup]:
    model = transformers_preview.own_class(state.model).__name__
    if model not in comfyui.NAMES:
        if configs.is_diffusers(state.model) and model not in comfyui.PUBLISHED_WITH_DIFFUSERS_NAMES:
            warn(
                f"The file will have diffusers' names, since the original ones are known only for "
                f"{' and '.join(comfyui.NAMES)}. If ComfyUI does not load it, convert the model's original single file."
            )
        return groups
    table = comfyui.NAMES[model]
    members: dict[str, dict[int, str]] = {}
    for name in (group.names[0] for group in groups):
        pattern = _BLOCK_NUMBER.sub("{}", name)
        known = pattern if pattern in table else pattern.rpartition(".")[0]
        if known not in table:
            raise Error(f"ComfyUI has no place for {name} in a {model}. Remove it, or use format='diffusers'.")
        key = table[known].format(*_BLOCK_NUMBER.findall(name)) + pattern.removeprefix(known)
        members.setdefault(key, {})[list(table).index(known)] = name
    return [SavedGroup([parts[place] for place in sorted(parts)], [key], True) for key, parts in members.items()]
