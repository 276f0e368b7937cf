"""The names that a model's source has for its tensors and its config's entries.

transformers renames both from release to release, and engines read them as the model's makers published them.
"""

import contextlib
import copy
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8bridge.errors import Error
from fp8bridge.formats import weight_conversions
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.formats.source import accounting
from fp8bridge.formats.source.origin import Origin
from fp8bridge.io import lookup

_OF_LOADING = {
    "quantization_config",
    "distributed_config",
    "_name_or_path",
    "transformers_version",
    "dtype",
    "torch_dtype",
}


def files_of(origin: Origin) -> ModelFiles:
    """Opens the source's weight files, if they are there. If an export has replaced them, the new ones do as well."""
    folder = Path(origin.folder)
    if origin.weight_files:
        paths = [folder / name for name in origin.weight_files]
        with contextlib.suppress(Error):
            return ModelFiles(paths if all(map(Path.is_file, paths)) else lookup.weight_files(folder))
    return ModelFiles()


class Spelling(NamedTuple):
    """Holds how a source differs from what transformers saves today."""

    keys: Mapping[str, str] = {}  # the source's, for those of transformers' that it spells otherwise
    turned: Collection[str] = ()  # the source's keys for the stacks whose matrices it has transposed

    def applied(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        renamed = {self.keys.get(key, key): each for key, each in saved.items()}
        return renamed | {key: renamed[key].mT.contiguous() for key in renamed.keys() & self.turned}


def spelling(model: nn.Module, origin: Origin, saved: Mapping[str, Tensor]) -> Spelling:
    source: Mapping[str, Tensor] = {} if accounting.is_other_task(model, origin.config) else files_of(origin).raw
    keys = _keys(model, set(saved), source) if source and saved.keys() - source.keys() else {}
    stacks = {keys.get(key, key): each for key, each in saved.items() if each.dim() == 3 and ".experts." in key}
    turned = [key for key, each in stacks.items() if key in source and each.mT.shape == source[key].shape != each.shape]
    return Spelling(keys, turned)


def _keys(model: nn.Module, written: set[str], source: Mapping[str, Tensor]) -> dict[str, str]:
    found: dict[str, str] = {}
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    for name_of in (weight_conversions.renaming(model), str):  # a rule may take a key only with the prefix, or without
        candidates = {name_of(key).removeprefix(prefix): key for key in sorted(source.keys() - written)}
        names = {key: name_of(key).removeprefix(prefix) for key in written - source.keys()}
        found |= {key: candidates[name] for key, name in names.items() if name in candidates}
    return found


def config(own: Any, origin: Origin) -> dict[str, Any] | None:
    """Returns the source's config.json, with the entries that have changed in a model's config since it was loaded.

    It returns None where transformers would not read that as the model's config, or an outdated entry may contradict a
    changed one.
    """
    source = {key: each for key, each in origin.config.items() if key != "quantization_config"}
    if source.get("model_type") != own.model_type:
        return None
    now = _entries(own)
    try:
        merged = _with_changes(source, _entries(type(own).from_dict(copy.deepcopy(source))), now)
        is_same = _entries(type(own).from_dict(copy.deepcopy(merged))) == now
    except Exception:  # a config class may refuse its entries in any way
        return None
    return merged if is_same else None


def _entries(config: Any) -> dict[str, Any]:
    """Returns a config's entries as JSON has them, but for those that say how the model was loaded."""
    entries: dict[str, Any] = json.loads(
        config.to_json_string(use_diff=False),
        object_hook=lambda table: {key: each for key, each in table.items() if key not in _OF_LOADING},
    )
    return entries


def _with_changes(source: Mapping[str, Any], before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    merged = copy.deepcopy(dict(source))
    for key in (key for key in now if key not in before or now[key] != before[key]):
        if key in before and key not in source and source.keys() - before.keys() - _OF_LOADING:
            raise ValueError(f"{key} may have been made from an outdated entry")
        parts = source.get(key), before.get(key), now[key]
        is_table = all(isinstance(each, dict) for each in parts)
        merged[key] = _with_changes(source[key], before[key], now[key]) if is_table else now[key]
    return merged
