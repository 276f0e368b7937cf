"""Which of a model's weights serving engines can read in FP8, and under which keys."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8bridge import records
from fp8bridge.engines import ENGINES, fused_with
from fp8bridge.errors import listed, warn
from fp8bridge.formats import conventions, weight_conversions
from fp8bridge.formats.conventions.protocol import ExportedLayer
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.source import source_names
from fp8bridge.formats.source.origin import Origin
from fp8bridge.formats.weight_conversions import SavedGroup
from fp8bridge.formats.write import ignore_list, kv_cache, towers, transformers_preview
from fp8bridge.formats.write.transformers_preview import COMPRESSED, HUB
from fp8bridge.formats.write.writer import FileWriter
from fp8bridge.kernels.scaling import BLOCK_WIDTH, E4M3, PER_GROUP, PER_ROW, Block
from fp8bridge.layers import kinds
from fp8bridge.planning.state import State
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe, name_of


class ServingWriter(FileWriter):
    """Writes only those weights in FP8 that engines can read. The constructor decides, with no collective."""

    def __init__(self, state: State, source: Origin, format: str, is_export: bool) -> None:
        super().__init__(state, conventions.named(format), source)
        self.format, self.is_export, self.model_types = format, is_export, transformers_preview.model_types(state.model)
        self.towers = towers.modules_of(state.model) if is_export else set()
        dropped = transformers_preview.tied_by_loader(state)
        self.names = [name for group in self.groups for name in group.names if name not in dropped]
        self.floats = {name: reason for name in self.weights if (reason := self._float_reason(name))}
        self.wanted = [name for name in self.weights if name not in self.floats]
        self.check_recipes(self.wanted)
        self.method = "mxfp8" if format == HUB and self.blocks() == {PER_GROUP} else format
        self.expands_at_load = format == COMPRESSED and self._must_expand_at_load()
        own_rules = weight_conversions.rules_of(state.model, for_saving=True)
        self.rules_of_transformers = weight_conversions.rules_of(state.model)
        self.misread_without_gpu: set[str] = set()  # what transformers reads no better from the source
        self._decide(own_rules, weight_conversions.stacking_rules(state.model, self._single_experts()))
        if self.served and (
            reason := transformers_preview.model_failure_reason(state.model, format, self.groups, self.served)
        ):
            self.floats = dict.fromkeys(self.weights, reason) | self.floats
        if self.floats.keys() == self.weights.keys():  # it is a float model's folder, then
            self._decide(own_rules, [])
        self.rounded_experts = self._round_experts_inputs() if is_export and format == COMPRESSED else {}
        self._serve_carried()
        self._separate_names()
        self.cache_amaxes: kv_cache.Amaxes = {}
        self.use_cache_amaxes(kv_cache.calibrated(state) if self.layers else {})

    def use_cache_amaxes(self, amaxes: kv_cache.Amaxes) -> None:
        """Makes the KV cache's scales from these amaxes, in place of the source's."""
        if amaxes:
            self.cache_amaxes, self.cache_scales = amaxes, kv_cache.scales(amaxes, self.groups)
            self.carried.keys = {key: each for key, each in self.carried.keys.items() if key not in self.cache_scales}
            self.carried.lose(self.carried.cache_scales(), "the KV cache has new scales")

    def blocks(self) -> set[Block]:
        return {self.weights[name].cast.block for name in self.wanted}

    def _single_experts(self) -> Sequence[str]:
        """Returns the projections of the experts that are written one by one, where transformers would save a stack."""
        if self.format == COMPRESSED and weight_conversions.is_built_unstacked(self.state.model):
            return ("gate_proj", "up_proj", "down_proj")
        return self.origin.single_experts if self.is_export else ()

    def _float_reason(self, name: str) -> str | None:
        weight, ties = self.weights[name], self.state.ties
        if weight.kind is not kinds.LINEAR and not weight.kind.is_stack:
            return "serving formats hold only nn.Linear layers and experts in FP8"
        if name in ties or name in ties.values():
            return "serving formats hold no tied weight in FP8"
        if weight.cast.block == PER_GROUP and not weight.recipe.is_mx:
            return "serving formats hold a scale for each 32 inputs only as MXFP8, which backend='native' keeps"
        if weight.module in self.towers and not records.of(weight.module).is_included:
            return towers.REASON
        for engine in ENGINES if self.is_export else ():
            patterns = (engine.float_only[each] for each in engine.float_only.keys() & {"", *self.model_types})
            if any(re.search(rf"(^|\.)({each})\.weight$", name) for each in patterns):
                return f"{engine.name} builds it only in float"
        return None if weight.cast.dtype == E4M3 else "serving formats hold only e4m3"

    def _decide(self, own_rules: list[Any], stacking_rules: list[Any]) -> None:
        """Decides each weight's keys and format, by running transformers' conversions on the meta device."""
        state, rules = self.state, [*own_rules, *stacking_rules]
        self.rules, self.loading_rules = rules, [*self.rules_of_transformers, *stacking_rules]
        on_meta = {name: torch.empty(state.tensors[name].shape, device="meta") for name in self.names}
        on_meta |= {name: each.on_meta() for name, each in self.weights.items() if name not in self.floats}
        saved = weight_conversions.as_saved(state.model, on_meta, rules)
        self.spelling = source_names.spelling(state.model, self.origin, saved)
        self.groups = [
            self._as_in_source(group) for group in weight_conversions.groups(state.model, on_meta, saved, rules)
        ]
        saved, self.served = self.spelling.applied(saved), {}
        for group in self.groups:
            if self.weights.keys() & group.names and (reason := self._serve(group, saved)):
                self._leave_float(group, reason)
        self._level_fused()

    def _as_in_source(self, group: SavedGroup) -> SavedGroup:
        keys = [self.spelling.keys.get(key, key) for key in group.keys]
        return SavedGroup(group.names, keys, group.is_converted or keys[0] in self.spelling.turned)

    def _level_fused(self) -> None:
        fused = collections.defaultdict(list)
        for group in self.groups:
            for name in (name for name in group.names if self.state.tensors[name].dim() > 1):
                fused[fused_with(name.rpartition(".")[0]), self.state.tensors[name].dim()].append(group)
        for groups in fused.values():
            for group in groups if len({self.served.get(key) for each in groups for key in each.keys}) > 1 else ():
                self._leave_float(group, "engines fuse it with a layer that is float, or has another recipe")

    def _serve(self, group: SavedGroup, saved: Mapping[str, Any]) -> str | None:
        """Returns why a group must be float, if it must."""
        weights = [self.weights[name] for name in group.names if name in self.weights and name not in self.floats]
        if len(weights) < len(group.names) or len({each.declared for each in weights}) > 1:
            return "the file joins it with a layer that is float, or has another recipe"
        wanted, is_stack = weights[0].declared, weights[0].kind.is_stack
        for key, coded in ((key, saved[key]) for key in group.keys):
            is_named = key.endswith(".weight") or not (is_stack or group.is_converted)
            if not isinstance(coded, FileFp8Tensor) or coded.dim() != 2 or not is_named:
                return "this family saves it in a form that has no FP8 convention"
            if reason := self._limit_reason(key, wanted.weight.block, coded.shape, is_stack):
                return reason
            choices = [each for each in (wanted.weight.block, PER_ROW) if each in self.convention.written_blocks]
            if (block := next((each for each in choices if _divides(each, coded)), None)) is None:
                return "no serving format has its blocks, as this family saves it"
            self.served[key] = wanted._replace(weight=wanted.weight._replace(block=block))
        if is_stack:
            return None
        if group.is_converted and self.expands_at_load:
            return transformers_preview.LOSES_SCALES
        served, rules = self.served[group.keys[0]], self.rules_of_transformers
        return transformers_preview.layer_failure_reason(self.state, self.convention, group, served, rules)

    def _limit_reason(self, key: str, block: Block, shape: Sequence[int], is_stack: bool) -> str | None:
        leaf = key.removesuffix(".weight").rpartition(".")[2]
        is_followed = any(leaf in parts[:-1] for engine in ENGINES for parts in engine.fused.values())
        is_as_published = (
            self.is_export and key in self.origin.short_blocks and not (is_followed and shape[0] % BLOCK_WIDTH)
        )
        for limit in (limit for engine in ENGINES for limit in engine.limits):
            if limit.rules_out(self.format, block, shape, is_stack):
                if not (limit.only_without_gpu and is_as_published):
                    return limit.reason
                self.misread_without_gpu.add(key)
        return None

    def _leave_float(self, group: SavedGroup, reason: str) -> None:
        self.floats |= {name: reason for name in group.names if name in self.weights and name not in self.floats}
        for key in group.keys:
            self.served.pop(key, None)

    def _round_experts_inputs(self) -> dict[str, set[str]]:
        """Returns, for each warning, the experts that are declared with the only recipe that an engine runs."""
        changed = collections.defaultdict(set)
        for name, keys in ((each.names[0], each.keys) for each in self.groups if each.keys[0] in self.served):
            for engine in ENGINES if self.weights[name].kind.is_stack else ():
                served = self.served[keys[0]]
                if (recipe := engine.experts_recipes.get(served.weight.block)) not in (None, name_of(served)):
                    self.served |= dict.fromkeys(keys, STORAGE[recipe])
                    cause = f"{engine.name} has no kernel for FP8 experts whose inputs stay float"
                    changed[f"will have the recipe {recipe!r}, with the same weights: {cause}."].add(
                        name.rpartition(".")[0]
                    )
        return changed

    def _serve_carried(self) -> None:
        """Keeps a carried layer, which the model does not have, in FP8 under a recipe of the model's own layers."""
        if not self.served:
            self.carried.lose(self.carried.cache_scales(), "a float model's folder has no scales")
        tensors: Mapping[str, Any] = self.carried.on_meta()
        self.carried_layers = ignore_list.carried_layers(tensors)
        own = [
            (self.served[each.keys[0]], self.weights[each.names[0]].kind.is_stack)
            for each in self.groups
            if each.keys[0] in self.served
        ]
        for layer, keys in self.carried_layers.items():
            recipes = dict.fromkeys(recipe for recipe, _ in sorted(own, key=lambda each: each[1] != layer.is_stack))
            fitting = [recipe for recipe in recipes if all(_holds(recipe, tensors[key]) for key in keys)]
            if fitting:
                exact = (each for each in fitting if each.weight.block == tensors[keys[0]].recipe.weight.block)
                self.served |= dict.fromkeys(keys, next(exact, fitting[0]))
        self.carried_codes = {key for key, each in tensors.items() if isinstance(each, FileFp8Tensor)}

    def _separate_names(self) -> None:
        """Leaves the list of float layers such that no engine finds an FP8 layer in it."""
        dropped = [
            SavedGroup([name], [name], False) for name in sorted(transformers_preview.tied_by_loader(self.state))
        ]
        groups = collections.defaultdict(list)
        for group in (*self.groups, *dropped):
            if (layer := ignore_list.layer_of(self.state, group)) is not None:
                groups[layer].append(group)
        for layer, keys in self.carried_layers.items():
            groups[layer].append(SavedGroup([], keys, False))
        in_fp32 = getattr(self.state.model, "_keep_in_fp32_modules", None) or ()
        implied = in_fp32 if self.format == HUB else ()  # transformers adds these to the list
        others = [ExportedLayer((name,)) for name in transformers_preview.heads_to_come(self.state.model)]
        for name in transformers_preview.mistaken_for_stacks(self.state) if self.format == HUB else ():
            others.append(ExportedLayer(tuple(transformers_preview.with_other_prefix(self.state.model, [name]))))
        while True:
            recipes = [(layer, self.served.get(each.keys[0])) for layer in groups for each in groups[layer]]
            self.layers = {layer: recipe for layer, recipe in recipes if recipe}
            floats = list(dict.fromkeys(layer for layer, recipe in recipes if not recipe)) + others
            # A module with a matrix of its own may be the parent of FP8 layers. No engine would quantize it.
            self.ignored = [
                each
                for each in floats
                if each.is_linear or not ignore_list.taken_in(each.names, self.layers, self.method)
            ]
            entries = [*implied, *(name for each in floats if each.is_linear for name in each.names)]
            if not (mistaken := ignore_list.taken_in(entries, self.layers, self.method)):
                return
            for layer, reason in mistaken.items():
                for group in groups[layer]:
                    self._leave_float(group, reason)
            self._level_fused()

    def config(self) -> dict[str, Any] | None:
        if not self.layers:
            return None
        ignored = ignore_list.with_joined(self.ignored) if self.is_export else self.ignored
        if self.format == COMPRESSED:
            in_fp8 = (name for layer in self.layers for name in layer.names)
            ignored = [*ignored, ExportedLayer(tuple(towers.patterns(self.state.modules, self.towers, in_fp8)))]
        config = self.convention.config(self.layers, ignored)
        if self.expands_at_load:
            config["dequantize"] = True
        if self.cache_amaxes:
            config |= self.convention.cache_config({})
        elif self._has_fp8_cache():
            config |= self.convention.cache_config(self.origin.quantization)
        unknown = conventions.unknown_keys(self.origin.quantization)
        if not self.has_only_powers_of_two and unknown.get("scale_fmt") == "ue8m0":  # loaders would round the scales
            del unknown["scale_fmt"]
        return unknown | config

    def _must_expand_at_load(self) -> bool:
        """Returns whether transformers must be told to expand the weights as it loads them.

        Else it does so at the first call of the whole model, and from then on also rounds its inputs.
        """
        schemes = self.state.schemes.values()
        has_float_inputs = not self.is_export and all(each.recipe == "weight_only" for each in schemes)
        dense = {each.cast.block for each in map(self.weights.__getitem__, self.wanted) if not each.kind.is_stack}
        is_mixed = len(dense) > 1  # it would expand all in the blocks of one
        return not is_mixed and (has_float_inputs or transformers_preview.calls_parts_first(self.state.model))

    def _has_fp8_cache(self) -> bool:
        """Returns whether the source declares an FP8 cache, and its scales are all there.

        A loader that is told of one takes any scale that it does not find from uninitialised memory.
        """
        keys = [*self.carried.keys, *(key for group in self.groups for key in group.keys)]
        of_keys, of_values = (
            {key.removesuffix(end) for key in keys if key.endswith(end)} for end in ("k_scale", "v_scale")
        )
        return self.origin.layout.has_fp8_cache and bool(of_keys) and of_keys == of_values

    def has_cache_scales(self) -> bool:
        return bool(self.cache_amaxes or self.carried.cache_scales())

    def _for_engines(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return kv_cache.under_engines_names(tensors, self.state.model) if self.is_export else tensors

    def on_meta(self) -> dict[str, Tensor]:
        measured = {key: each.to("meta") for key, each in self.cache_scales.items()} if self.cache_amaxes else {}
        return self._for_engines(super().on_meta() | measured)

    def carried_tensors(self) -> Iterator[dict[str, Tensor]]:
        yield from map(self._for_engines, super().carried_tensors())
        if self.cache_amaxes:
            yield self._for_engines(self.cache_scales)
        config = self.config() or {}
        unknown = conventions.unknown_keys(self.origin.quantization) if self.weights else {}
        if lost := [key for key, value in unknown.items() if value is not None and key not in config]:
            warn(f"The source's {listed(lost)} is not written: it no longer holds for these weights' scales.")


def _holds(recipe: StorageRecipe, tensor: Tensor) -> bool:
    if not isinstance(tensor, FileFp8Tensor) or tensor.dim() != 2 or tensor.parts.codes.dtype != E4M3:
        return False
    has_scale = recipe.input_scale is None or tensor.recipe.input_scale is not None
    return has_scale and recipe.is_mx == tensor.recipe.is_mx and _divides(recipe.weight.block, tensor)


def _divides(block: Block, coded: FileFp8Tensor) -> bool:
    """Returns whether repeating a tensor's scales can give that block."""
    pairs = zip(coded.parts.block, block, coded.shape, strict=True)
    return all(not old or old >= size or (new and old % new == 0) for old, new, size in pairs)
