"""transformers 5 renames and stacks some weights as it loads and saves them. Its own rules do that here too."""

import collections
import importlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8bridge.engines import transformers as engine
from fp8bridge.errors import Error
from fp8bridge.layers import kinds

USED = "_weight_conversions"  # of a model: the rules that its file needed, by which it is saved
_LOADING = "transformers.core_model_loading"
_SINGLE_EXPERT = re.compile(r"experts\.0\.(\w+)\.weight$")
_PARTS_OF_STACKS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}


class SourceKeys(NamedTuple):
    """Holds the keys of a file that one or more of a model's tensors are made from."""

    name: str
    keys: dict[str | None, list[str]]  # by the pattern that they match
    converter: Any

    @property
    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    @property
    def is_by_expert(self) -> bool:
        """Returns whether the keys make one stack, in which each expert depends on its own keys alone."""
        if self.converter is None or len(self.converter.target_patterns) > 1:
            return False
        (first, *rest), dims = self.converter.operations, ("dim", "dim0", "dim1")
        is_within = (
            type(op).__name__ in ("Concatenate", "Transpose") and all(getattr(op, d, 1) > 0 for d in dims)
            for op in rest
        )
        return (
            type(first).__name__ == "MergeModulelist"
            and first.dim == 0
            and all(is_within)
            and not any(getattr(op, "check_dims", False) for op in rest)
        )

    def expert(self, index: int) -> "SourceKeys":
        return self._replace(keys={pattern: keys[index : index + 1] for pattern, keys in self.keys.items()})

    def tensors(self, model: nn.Module, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(self.keys[None][0])}
        for pattern, keys in self.keys.items():
            self.converter.collected_tensors[pattern] = [read(key) for key in keys]
        made = self.converter.convert(self.name, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


class SavedGroup(NamedTuple):
    """Holds the names of a model's tensors, and the keys that they are saved under together."""

    names: list[str]
    keys: list[str]
    is_converted: bool  # not only renamed


def rules_of(model: nn.Module, for_saving: bool = False) -> list[Any]:
    if not hasattr(model, "base_model_prefix") or not find_spec("transformers.conversion_mapping"):
        return []
    used = getattr(model, USED, None) if for_saving else None
    # Another library's quantizer has rules for its own files, which cannot be reversed.
    if used is not None and not any(hasattr(op, "hf_quantizer") for r in used for op in getattr(r, "operations", ())):
        return list(used)
    mapping = importlib.import_module("transformers.conversion_mapping")
    rules: list[Any] = mapping.get_model_conversion_mapping(model, add_legacy=not for_saving)
    return [each for each in rules if not for_saving or type(each).__name__ != "PrefixChange"]


def loading_rules(model: nn.Module, keys: Iterable[str], rules: Sequence[Any] | None = None) -> list[Any]:
    """Returns transformers' rules, and ours for the single experts of a file that those do not stack."""
    rules = rules_of(model) if rules is None else list(rules)
    return [*rules, *stacking_rules(model, single_experts(keys, rules))]


def single_experts(keys: Iterable[str], rules: Sequence[Any]) -> list[str]:
    """Returns the names of the projections of single experts that no rule stacks."""
    rename = _renamer(rules)
    renamed = (rename(key)[0] for key in keys if ".0." in key and "expert" in key)
    return sorted({match[1] for name in renamed if (match := _SINGLE_EXPERT.search(name))})


def stacking_rules(model: nn.Module, projections: Collection[str]) -> list[Any]:
    """Returns rules that stack single experts with those projections. A reader then checks the shapes."""
    if not (projections and hasattr(model, "base_model_prefix") and find_spec(_LOADING)):
        return []
    ops, rules = importlib.import_module(_LOADING), {}
    for path, module in model.named_modules():
        is_interleaved = not getattr(module, "is_concatenated", True)
        for stack, kind in kinds.claimed(module).items() if not is_interleaved else ():
            parts = next((each for each in _PARTS_OF_STACKS.get(stack, ()) if set(each) <= set(projections)), None)
            if parts is None or not kind.is_stack or (name := path.rpartition(".")[2], stack) in rules:
                continue
            steps = [ops.MergeModulelist(0)]
            if len(parts) > 1:
                steps.append(ops.Concatenate(1))
            if getattr(kind, "is_transposed", False):
                steps.append(ops.Transpose(1, 2))
            keys = [f".{name}.*.{part}.weight" for part in parts]
            rules[name, stack] = ops.WeightConverter(keys, f".{name}.{stack}", steps)
    return list(rules.values())


def is_built_unstacked(model: nn.Module) -> bool:
    """Returns whether transformers builds the model with single experts for a compressed-tensors file."""
    return any(cls.__name__ in engine.UNSTACKED_EXPERTS for each in model.modules() for cls in type(each).__mro__)


def sources(model: nn.Module, keys: Iterable[str], names: Collection[str], rules: Sequence[Any]) -> list[SourceKeys]:
    rename, prefix = _renamer(rules), getattr(model, "base_model_prefix", "")

    def find(key: str) -> str | None:
        """Returns the model's name for a key. A base model's file has no prefix, and a file with a head has one."""
        return next((name for name in (key, f"{prefix}.{key}", key.removeprefix(f"{prefix}.")) if name in names), None)

    groups: dict[str, SourceKeys] = {}
    for key in sorted(keys, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(9), key)):  # experts in order
        renamed, pattern, converter = rename(key)
        if (name := find(renamed) or find(renamed.replace("*.", "0."))) is None:
            name, pattern, converter = find(key) or key, None, None
        source = groups.setdefault(name, SourceKeys(name, collections.defaultdict(list), converter))
        source.keys[pattern].append(key)
    return list(groups.values())


def as_saved(model: nn.Module, tensors: Mapping[str, Tensor], rules: Sequence[Any]) -> dict[str, Tensor]:
    """Returns tensors under the keys that `save_pretrained` writes. One that is only renamed stays the same object."""
    if not rules:
        return dict(tensors)
    stand_in = object.__new__(type(model))  # FSDP's own __new__ would run the constructor
    vars(stand_in).update(vars(model) | {USED: list(rules)})
    saved: dict[str, Tensor] = importlib.import_module(_LOADING).revert_weight_conversion(stand_in, dict(tensors))
    return saved


def groups(
    model: nn.Module, own: Mapping[str, Tensor], saved: Mapping[str, Tensor], rules: list[Any]
) -> list[SavedGroup]:
    """Pairs a model's tensors with the keys that `as_saved` has made of them.

    What is more than renamed is found by loading it, which also shows that it loads.
    """
    names = {id(each): name for name, each in own.items()}
    found = [SavedGroup([names[id(each)]], [key], False) for key, each in saved.items() if id(each) in names]
    for source in sources(model, (key for key, each in saved.items() if id(each) not in names), own, rules):
        made = source.tensors(model, saved.__getitem__)
        if all(name in own and each.shape == own[name].shape for name, each in made.items()):
            found.append(SavedGroup(list(made), source.all_keys, True))
    if lost := own.keys() - {name for group in found for name in group.names}:
        raise Error(
            f"transformers could not load {min(lost)} from the keys that it saves it under. Use fp8bridge.save."
        )
    order = {name: index for index, name in enumerate(own)}
    return sorted(found, key=lambda group: order[group.names[0]])


def renaming(model: nn.Module) -> Callable[[str], str]:
    """Returns a function that gives one name to all the keys that transformers loads into the same place."""
    rename = _renamer([each for each in rules_of(model) if not hasattr(each, "operations")])
    return lambda key: rename(key)[0]


def _renamer(rules: Sequence[Any]) -> Callable[[str], tuple[str, str | None, Any]]:
    if not rules:
        return lambda key: (key, None, None)
    loading = importlib.import_module(_LOADING)
    renamings, converters = (
        [each for each in rules if isinstance(each, kind)] for kind in (loading.WeightRenaming, loading.WeightConverter)
    )

    def rename(key: str) -> tuple[str, str | None, Any]:
        renamed, pattern = loading.rename_source_key(key, renamings, converters)
        return renamed, pattern, next((each for each in converters if pattern in each.source_patterns), None)

    return rename


def forget_quantizer(model: Any) -> None:
    """Takes the quantizer off a model whose weights are float, and keeps the rules by which it is saved."""
    for name in engine.LOADER_TRACES:
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)
