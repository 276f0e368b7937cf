"""Which of a model's weights serving engines can read in FP8, and under which keys."""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fp8bridge import adapters, formats
from fp8bridge.engines import ENGINES, transformers
from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats import conversions
from fp8bridge.formats.coded import Coded
from fp8bridge.formats.convention import Convention, Layer
from fp8bridge.formats.conversions import Group
from fp8bridge.formats.writer import Writer
from fp8bridge.kernels.formats import (
    E4M3,
    PER_GROUP,
    PER_ROW,
    PER_TILE,
    Block,
)
from fp8bridge.layers import kinds
from fp8bridge.planning.state import State
from fp8bridge.tensor.recipes import STORAGE, StorageRecipe, name_of

COMPRESSED, HUB = "compressed-tensors", "fp8"


class Serving(Writer):
    """The constructor decides, refuses and warns, with no collective. With no format, it is for transformers alone."""

    def __init__(self, state: State, format: str | None) -> None:
        super().__init__(state, formats.named(COMPRESSED if format is None else format))
        dropped = _tied_by_loader(state)
        self.names = [name for group in self.groups for name in group.names if name not in dropped]
        self.floats = {name: reason for name in self.weights if (reason := self._float_reason(name))}
        wanted = {name: each.cast.block for name, each in self.weights.items() if name not in self.floats}
        if format is None and set(wanted.values()) in ({PER_TILE}, {PER_GROUP}):
            self.convention = formats.named(HUB)
        self.format = self.convention.format
        self.check_recipes(wanted)
        if format is not None and (not wanted or "weight" in wanted):
            cause = (
                "they cannot hold GPT-2's Conv1D or a convolution. Use fp8bridge.save"
                if self.weights
                else "call prepare first"
            )
            if reasons := [why for name, why in self.floats.items() if self.weights[name].kind is kinds.LINEAR]:
                cause = f"{reasons[0]}. Use fp8bridge.save"
            raise Error(f"Serving formats hold the FP8 nn.Linear layers inside a model, and this has none: {cause}.")
        self.own_rules = conversions.rules_of(state.model, for_saving=True)
        # For compressed-tensors, transformers builds those families with single experts.
        self._decide(
            [*self.own_rules, *(conversions.unstacked_experts(state.model) if self.format == COMPRESSED else ())]
        )
        if self.served and (reason := model_failure_reason(state.model, self.format, self.groups, self.served)):
            self.floats = dict.fromkeys(self.weights, reason) | self.floats
        if self.floats.keys() == self.weights.keys():  # it is a float model's folder, then
            self._decide(self.own_rules)
        self.rounded_experts = self._round_experts_inputs() if format == COMPRESSED else {}
        self.config = self._config()
        self._warn()

    def _float_reason(self, name: str) -> str | None:
        weight, ties = self.weights[name], self.state.ties
        if weight.kind is not kinds.LINEAR and not weight.kind.is_stack:
            return "serving formats hold only nn.Linear layers and experts in FP8"
        if name in ties or name in ties.values():
            return "serving formats hold no tied weight in FP8"
        if weight.cast.block == PER_GROUP and not weight.recipe.is_mx:
            return "serving formats hold a scale for each 32 inputs only as MXFP8, which backend='native' keeps"
        return None if weight.cast.dtype == E4M3 else "serving formats hold only e4m3"

    def _decide(self, rules: list[Any]) -> None:
        """By sending the model through transformers' conversions on the meta device."""
        state, self.rules = self.state, rules
        on_meta = {name: torch.empty(state.tensors[name].shape, device="meta") for name in self.names}
        on_meta |= {name: each.on_meta() for name, each in self.weights.items() if name not in self.floats}
        saved = conversions.as_saved(state.model, on_meta, rules)
        self.groups = conversions.groups(state.model, on_meta, saved, rules)
        self.served = {}
        fused = collections.defaultdict(list)
        for group in self.groups:
            for name in (name for name in group.names if on_meta[name].dim() > 1):
                fused[_fused_with(name.rpartition(".")[0]), on_meta[name].dim()].append(group)
            if self.weights.keys() & group.names and (reason := self._serve(group, saved)):
                self._leave_float(group, reason)
        for groups in fused.values():
            for group in groups if len({self.served.get(key) for each in groups for key in each.keys}) > 1 else ():
                self._leave_float(group, "engines fuse it with a layer that is float, or has another recipe")

    def _serve(self, group: Group, saved: Mapping[str, Any]) -> str | None:
        """Returns why a group must be float, if it must."""
        weights = [self.weights[name] for name in group.names if name in self.weights and name not in self.floats]
        if len(weights) < len(group.names) or len({each.declared for each in weights}) > 1:
            return "the file joins it with a layer that is float, or has another recipe"
        wanted, is_stack = weights[0].declared, weights[0].kind.is_stack
        for key, coded in ((key, saved[key]) for key in group.keys):
            if not isinstance(coded, Coded) or coded.dim() != 2 or not key.endswith(".weight"):
                return "this family saves it in a form that has no FP8 convention"
            for limit in (limit for engine in ENGINES for limit in engine.limits):
                if limit.rules_out(self.format, wanted.weight.block, coded.shape, is_stack):
                    return limit.reason
            choices = [each for each in (wanted.weight.block, PER_ROW) if each in self.convention.written_blocks]
            if (block := next((each for each in choices if _divides(each, coded)), None)) is None:
                return "no serving format has its blocks, as this family saves it"
            self.served[key] = wanted._replace(weight=wanted.weight._replace(block=block))
        served = self.served[group.keys[0]]
        return None if is_stack else layer_failure_reason(self.state, self.convention, group, served, self.own_rules)

    def _leave_float(self, group: Group, reason: str) -> None:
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

    def _config(self) -> dict[str, Any] | None:
        """None if no layer is in FP8."""
        layers: dict[Layer, StorageRecipe] = {}
        floats: dict[Layer, None] = {}
        dropped = [Group([name], [name], False) for name in sorted(_tied_by_loader(self.state))]
        for group in (*self.groups, *dropped):
            modules = [name.rpartition(".")[0] for name in group.names if self.state.tensors[name].dim() > 1]
            if not all(modules) or all(isinstance(self.state.modules.get(n), nn.Embedding) for n in modules):
                continue
            path, _, parameter = group.names[0].rpartition(".")
            kind = kinds.of(self.state.modules.get(path, nn.Module()), parameter)
            is_stack = kind is not None and kind.is_stack and kind.is_default
            in_file = [key.rpartition(".")[0] for key in group.keys]
            if is_stack and len(set(in_file)) > 1:  # the parent of the single experts
                in_file = [re.sub(r"\.\d+(\.[^.]+)?$", "", in_file[0])]
            layer = Layer(
                tuple(dict.fromkeys(with_other_prefix(self.state.model, filter(None, (*modules, *in_file))))),
                is_stack,
            )
            if group.keys[0] in self.served:
                layers[layer] = self.served[group.keys[0]]
            else:
                floats[layer] = None
        floats |= {Layer((name,)): None for name in heads_to_come(self.state.model)}
        return self.convention.config(layers, floats) if layers else None

    def _warn(self) -> None:
        modules = self.state.modules
        if attention := [
            f"{name}.{child}" for name, each in modules.items() for child in adapters.describe(each).attention
        ]:
            warn(f"An export leaves attention's inputs in float, and drops {listed(attention)}.")
        in_mx = (name for name, each in self.weights.items() if each.recipe.is_mx and name not in self.floats)
        if self.format == COMPRESSED and any(self.state.tensors[n].dtype != torch.bfloat16 for n in in_mx):
            warn(
                "transformers expands MXFP8 from compressed-tensors to bfloat16, and this model has another dtype. "
                "Load the export with dtype=torch.bfloat16, or use format='fp8'."
            )
        for change, names in self.rounded_experts.items():
            warn(f"{listed(names)} {change}")
        by_reason = collections.defaultdict(set)
        for name, reason in self.floats.items():
            by_reason[reason].add(name.rpartition(".")[0])
        for name in modules.keys() - self.state.schemes.keys():
            if adapters.rounded_by(modules[name]):
                by_reason["serving formats have no recipe for it"].add(name)
        for reason, names in by_reason.items():
            warn(f"{listed(names)} will be float, with the values that the model has: {reason}.")


def _fused_with(name: str) -> str:
    """A name that is the same for all parts of a layer that an engine fuses."""
    parent, _, leaf = name.rpartition(".")
    return f"{parent}.{next((parts[0] for engine in ENGINES for parts in engine.fused if leaf in parts), leaf)}"


def _divides(block: Block, coded: Coded) -> bool:
    """Whether repeating the scales can give that block."""
    pairs = zip(coded.parts.block, block, coded.shape, strict=True)
    return all(not old or old >= size or (new and old % new == 0) for old, new, size in pairs)


def _tied_by_loader(state: State) -> set[str]:
    """Any other tied tensor is written under each of its names."""
    tensors, declared = state.tensors, declared_ties(state)
    return {name for name, source in declared.items() if name in tensors and tensors[name] is tensors.get(source)}


def own_class(module: nn.Module) -> type:
    """The one that a loader builds: none that FSDP or a backend has put in its place."""
    return next(each for each in type(module).__mro__ if each is nn.Linear or not _is_made_at_run_time(each))


def _is_made_at_run_time(cls: type) -> bool:
    return cls.__module__.startswith(("torch.", "abc", "fp8bridge.")) or adapters.is_backends_class(cls)


def declared_ties(state: State) -> dict[str, str]:
    """The tensors that a loader ties by the config, each with its source."""
    model: Any = state.model
    if hasattr(model, "get_expanded_tied_weights_keys"):
        return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return {}
    return {name: first for name, first in state.ties.items() if isinstance(state.owner(first), nn.Embedding)}


def with_other_prefix(model: nn.Module, names: Iterable[str]) -> Iterator[str]:
    """A file may be loaded into the base model of the one that saved it, or into a model with a head."""
    prefix = getattr(model, "base_model_prefix", "")
    for name in names:
        yield name
        if prefix:
            yield name.removeprefix(f"{prefix}.") if hasattr(model, prefix) else f"{prefix}.{name}"


def heads_to_come(model: nn.Module) -> tuple[str, ...]:
    """Those that a base model's file may be loaded beside. They are float."""
    prefix = getattr(model, "base_model_prefix", "")
    heads = transformers.HEADS if prefix and not hasattr(model, prefix) else ()
    return tuple(name for name in heads if not hasattr(model, name))


def layer_failure_reason(
    state: State, convention: Convention, group: Group, served: StorageRecipe, rules: Sequence[Any]
) -> str | None:
    """Why a linear layer's scales would not reach it."""
    model, format = state.model, convention.format
    for engine in (engine for engine in ENGINES if format in engine.plain_linear_formats):
        if any(own_class(state.owner(name)) is not nn.Linear for name in group.names):
            return f"on a GPU, {engine.name} reads format={format!r} only into plain nn.Linear layers"
    if group.is_converted:  # it is split or joined as it loads, which only a scale for each row survives
        is_safe = (
            format == COMPRESSED
            and served.weight.block == PER_ROW
            and served.input_scale is None
            and _is_cut_by_rows(model, group, rules)
        )
    else:
        key, name = (each[0].removesuffix("weight") + convention.scale_name for each in (group.keys, group.names))
        is_safe = key == name or conversions.sources(model, [key], {name}, rules)[0].name == name
    return None if is_safe else "transformers converts this family's weight as it loads, and loses the scales"


def _is_cut_by_rows(model: nn.Module, group: Group, rules: Sequence[Any]) -> bool:
    (source,) = conversions.sources(model, group.keys, group.names, rules)
    return all(type(op).__name__ in transformers.ROW_CONVERSIONS and op.dim == 0 for op in source.converter.operations)


def model_failure_reason(model: nn.Module, format: str, groups: Sequence[Group], served: Collection[str]) -> str | None:
    """Why transformers fails on any FP8 file of a model."""
    in_fp8 = "\n".join(name for group in groups if group.keys[0] in served for name in group.names)
    for rule in conversions.rules_of(model):
        splits_weights = len(rule.target_patterns) > 1 and all(
            each.endswith(".weight") for each in rule.source_patterns
        )
        if not splits_weights or any(op.supports_many_to_many for op in getattr(rule, "operations", ())):
            continue
        if hasattr(rule, "operations") and (
            format == HUB or not re.search(f"{rule.target_patterns[0]}$", in_fp8, re.MULTILINE)
        ):
            return "transformers cannot load this family from FP8 files of this format"
    if format == HUB and any(
        re.search(r"\.scale\b", key) for each in groups if each.keys != each.names for key in each.keys
    ):
        return "transformers takes this family's own scales for those of format='fp8'"
    return None


def has_own_head(state: State) -> bool:
    """Whether the config ties a head that the model does not."""
    declared = declared_ties(state)
    return len(declared) == 1 and state.tensors.get(min(declared)) is not state.tensors.get(min(declared.values()))
