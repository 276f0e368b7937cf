"""transformers 5 renames and stacks some weights as it loads them. Its own rules do that here too."""

import collections
import importlib
import re
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch import Tensor, nn


class Source(NamedTuple):
    """The keys that one or more of a model's tensors are made from."""

    name: str
    keys: dict[str | None, list[str]]  # by the pattern that they match
    converter: Any

    def tensors(self, model: nn.Module, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(self.keys[None][0])}
        for pattern, keys in self.keys.items():
            self.converter.collected_tensors[pattern] = [read(key) for key in keys]
        made = self.converter.convert(self.name, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def sources(model: nn.Module, keys: Iterable[str], names: set[str]) -> list[Source]:
    rename, prefix = _renamer(model), getattr(model, "base_model_prefix", "")

    def find(key: str) -> str | None:
        """A base model's file has no prefix, and a file with a head has one."""
        return next((name for name in (key, f"{prefix}.{key}", key.removeprefix(f"{prefix}.")) if name in names), None)

    groups: dict[str, Source] = {}
    for key in sorted(keys, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(9), key)):  # experts in order
        renamed, pattern, converter = rename(key)
        if (name := find(renamed)) is None:
            name, pattern, converter = find(key) or key, None, None
        source = groups.setdefault(name, Source(name, collections.defaultdict(list), converter))
        source.keys[pattern].append(key)
    return list(groups.values())


def _renamer(model: nn.Module) -> Callable[[str], tuple[str, str | None, Any]]:
    if not hasattr(model, "base_model_prefix") or not find_spec("transformers.conversion_mapping"):
        return lambda key: (key, None, None)
    loading = importlib.import_module("transformers.core_model_loading")
    rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings, converters = (
        [each for each in rules if isinstance(each, kind)] for kind in (loading.WeightRenaming, loading.WeightConverter)
    )

    def rename(key: str) -> tuple[str, str | None, Any]:
        renamed, pattern = loading.rename_source_key(key, renamings, converters)
        return renamed, pattern, next((each for each in converters if pattern in each.source_patterns), None)

    return rename
