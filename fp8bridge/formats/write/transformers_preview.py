"""What transformers will make of a folder that we write: the classes and ties that it builds, and where it fails."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from fp8bridge import adapters
from fp8bridge.engines import ENGINES, transformers
from fp8bridge.formats import weight_conversions
from fp8bridge.formats.conventions.protocol import Convention
from fp8bridge.formats.weight_conversions import SavedGroup
from fp8bridge.kernels.scaling import PER_ROW
from fp8bridge.layers import kinds
from fp8bridge.planning.state import State
from fp8bridge.tensor.recipes import StorageRecipe

COMPRESSED, HUB = "compressed-tensors", "fp8"
LOSES_SCALES = "transformers converts this family's weight as it loads, and loses the scales"


def own_class(module: nn.Module) -> type:
    """Returns the class that a loader builds for a module, and none that FSDP or a backend has put in its place."""
    return next(each for each in type(module).__mro__ if each is nn.Linear or not _is_made_at_run_time(each))


def _is_made_at_run_time(cls: type) -> bool:
    is_torchs_own = cls.__module__.startswith("torch.nn.modules.")
    return (
        cls.__module__.startswith(("torch.", "abc", "fp8bridge.")) and not is_torchs_own
    ) or adapters.is_backends_class(cls)


def declared_ties(state: State) -> dict[str, str]:
    """Returns the tensors that a loader ties by the config, each with its source."""
    model: Any = state.model
    if hasattr(model, "get_expanded_tied_weights_keys"):
        return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return {}
    return {name: first for name, first in state.ties.items() if isinstance(state.owner(first), nn.Embedding)}


def with_other_prefix(model: nn.Module, names: Iterable[str]) -> Iterator[str]:
    """Yields each name with and without the base model's prefix, since a file may be loaded into either."""
    prefix = getattr(model, "base_model_prefix", "")
    for name in names:
        yield name
        if prefix:
            yield name.removeprefix(f"{prefix}.") if hasattr(model, prefix) else f"{prefix}.{name}"


def heads_to_come(model: nn.Module) -> tuple[str, ...]:
    """Returns the names of the heads that a base model's file may be loaded beside. They are float."""
    prefix = getattr(model, "base_model_prefix", "")
    heads = transformers.HEADS if prefix and not hasattr(model, prefix) else ()
    return tuple(name for name in heads if not hasattr(model, name))


def layer_failure_reason(
    state: State, convention: Convention, group: SavedGroup, served: StorageRecipe, rules: Sequence[Any]
) -> str | None:
    """Returns why a linear layer's scales would not reach it, if they would not."""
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
        is_safe = key == name or weight_conversions.sources(model, [key], {name}, rules)[0].name == name
    return None if is_safe else LOSES_SCALES


def _is_cut_by_rows(model: nn.Module, group: SavedGroup, rules: Sequence[Any]) -> bool:
    (source,) = weight_conversions.sources(model, group.keys, group.names, rules)
    return all(type(op).__name__ in transformers.ROW_CONVERSIONS and op.dim == 0 for op in source.converter.operations)


def model_failure_reason(
    model: nn.Module, format: str, groups: Sequence[SavedGroup], served: Collection[str]
) -> str | None:
    """Returns why transformers fails on any FP8 file of a model, if it does."""
    in_fp8 = "\n".join(name for group in groups if group.keys[0] in served for name in group.names)
    for rule in weight_conversions.rules_of(model):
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


def mistaken_for_stacks(state: State) -> list[str]:
    """Returns the modules that transformers replaces by stacked experts for their name, in format="fp8" on a GPU."""
    stacks = {
        name
        for name, each in state.modules.items()
        if any(k.is_stack and k.is_default for k in kinds.claimed(each).values())
    }
    return [name for name in state.modules if name.endswith(".experts") and name not in stacks]


def calls_parts_first(model: Any) -> bool:
    """Returns whether a model is usually run through its parts, as by `generate` of T5 or by SentenceTransformer."""
    if not hasattr(model, "can_generate"):
        return False
    return not model.can_generate() or model.config.is_encoder_decoder or bool(model.config.sub_configs)


def model_types(model: nn.Module) -> set[str]:
    configs = (vars(each).get("config") for each in model.modules())
    return {name for each in configs if isinstance(name := getattr(each, "model_type", None), str)}


def has_own_head(state: State) -> bool:
    """Returns whether the config ties a head that the model does not."""
    declared = declared_ties(state)
    return len(declared) == 1 and state.tensors.get(min(declared)) is not state.tensors.get(min(declared.values()))


def tied_by_loader(state: State) -> set[str]:
    """Returns the tied tensors that a loader ties again. Any other is written under each of its names."""
    tensors, declared = state.tensors, declared_ties(state)
    return {name for name, source in declared.items() if name in tensors and tensors[name] is tensors.get(source)}
