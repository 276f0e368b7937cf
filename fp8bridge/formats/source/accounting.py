"""Each tensor of a file is used, carried or left by name, and each of the model's is filled or reported as new."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats.read.model_files import ATTENTION_SCALE

RECOMPUTED = re.compile(r"(inv_freq|position_ids|num_batches_tracked|attn\.(masked_)?bias)$")
IN_A_LAYER = re.compile(r"\.\d+\.")
_COUNT_OF_LAYERS = re.compile(r"(layers|^n_layer|^depth)$")
OTHER_TASK, FEWER_LAYERS = "the model is built for another task", "the model is built with fewer layers"


class Unused(NamedTuple):
    carried: list[str]
    left: dict[str, str]  # with the reason


def unused(model: nn.Module, keys: Iterable[str], config: Mapping[str, Any]) -> Unused:
    """Sorts a file's unused keys into those that an export carries and those that it leaves, by the file's `config`.

    A reader of the export would refuse the tensors of another architecture.
    """
    found = Unused([], {})
    has_other_task, is_shorter = is_other_task(model, config), has_other_depth(model, config)
    for key in (key for key in keys if not RECOMPUTED.search(key)):
        if is_shorter and IN_A_LAYER.search(key):
            found.left[key] = FEWER_LAYERS
        elif has_other_task and not ATTENTION_SCALE.search(key):
            found.left[key] = OTHER_TASK
        else:
            found.carried.append(key)
    return found


def check_missing(
    model: Any, missing: Collection[str], spare: Iterable[str], config: Mapping[str, Any], is_fp8: bool, where: object
) -> None:
    """Refuses, or warns of, the model's tensors that a file lacks.

    Only the head of a new task may keep its initial values, or else a tensor that nothing in a float file may be.
    """
    optional = [RECOMPUTED.pattern, *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())]
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    tied = {name for pair in ties if not set(missing).issuperset(pair) for name in pair}
    lacking = [name for name in missing if name not in tied and not any(re.search(each, name) for each in optional)]
    candidates = [key for key in spare if not (RECOMPUTED.search(key) or ATTENTION_SCALE.search(key))]
    if is_other_task(model, config) or not config.get("architectures"):
        lacking = [name for name in lacking if not _is_head(model, name, missing)]
    if is_other_task(model, config):  # whose head is not these weights under another name
        candidates = list(filter(IN_A_LAYER.search, candidates))
    if not lacking:
        return
    if is_fp8 or candidates:
        beside = f", and has {listed(candidates)}, for which the model has no place" if candidates else ""
        raise Error(
            f"{where} lacks {listed(lacking)}{beside}. Those weights would be random. "
            "Download the model again, or load it with the class and the config that it was saved from."
        )
    warn(f"{where} lacks {listed(lacking)}. Those weights are new, and have their initial values.")


def _is_head(model: Any, name: str, missing: Collection[str]) -> bool:
    prefix, child = getattr(model, "base_model_prefix", ""), name.partition(".")[0]
    if "pooler" in name or (prefix and hasattr(model, prefix)):
        return "pooler" in name or child != prefix
    has_head = any("For" in each for each in _class_names(model))
    return has_head and all(each in missing for each in model.state_dict() if each.partition(".")[0] == child)


def is_other_task(model: nn.Module, config: Mapping[str, Any]) -> bool:
    """Returns whether the file was saved for another task.

    Remote code may call the same architecture otherwise, so only the part after "For" counts.
    """
    saved = config.get("architectures")
    if not (isinstance(saved, list) and saved and hasattr(model, "base_model_prefix")):
        return False
    return {_task(str(name)) for name in saved}.isdisjoint(map(_task, _class_names(model)))


def _class_names(model: nn.Module) -> list[str]:
    """Returns the names of a model's class and its bases, since FSDP or the user may have made a subclass."""
    return [cls.__name__ for cls in type(model).__mro__]


def _task(name: str) -> str:
    return name.rpartition("For")[2].lower()


def has_other_depth(model: nn.Module, config: Mapping[str, Any]) -> bool:
    return _counts_differ(getattr(model, "config", None), config)


def _counts_differ(own: Any, saved: Mapping[str, Any]) -> bool:
    for key, value in saved.items():
        if isinstance(value, Mapping) and _counts_differ(getattr(own, key, None), value):
            return True
        if isinstance(value, int) and _COUNT_OF_LAYERS.search(key) and getattr(own, key, None) not in (None, value):
            return True
    return False


def text_option(config: Mapping[str, Any], key: str) -> Any:
    """Returns an option of the language model in a config.json."""
    inner = config.get("text_config")
    return inner.get(key, config.get(key)) if isinstance(inner, Mapping) else config.get(key)


def own_option(model: nn.Module, key: str) -> Any:
    config: Any = getattr(model, "config", None)
    return getattr(getattr(config, "text_config", None) or config, key, None)
