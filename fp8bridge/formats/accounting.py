"""Each tensor of a file is used, carried or left by name, and each of the model's is filled or reported as new."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats.published import ATTENTION_SCALE

RECOMPUTED = re.compile(r"(inv_freq|position_ids|num_batches_tracked|attn\.(masked_)?bias)$")
IN_A_LAYER = re.compile(r"\.\d+\.")
OTHER_TASK, FEWER_LAYERS = "the model is built for another task", "the model is built with fewer layers"


class Unused(NamedTuple):
    carried: list[str]
    left: dict[str, str]  # with the reason


def unused(model: nn.Module, keys: Iterable[str], config: Mapping[str, Any]) -> Unused:
    """`config` is the file's. A reader of an export would refuse the tensors of another architecture."""
    found = Unused([], {})
    is_other_task, is_shorter = _is_other_task(model, config), has_other_depth(model, config)
    for key in (key for key in keys if not RECOMPUTED.search(key)):
        if is_shorter and IN_A_LAYER.search(key):
            found.left[key] = FEWER_LAYERS
        elif is_other_task and not ATTENTION_SCALE.search(key):
            found.left[key] = OTHER_TASK
        else:
            found.carried.append(key)
    return found


def check_missing(
    model: Any, missing: Collection[str], spare: Iterable[str], config: Mapping[str, Any], is_fp8: bool, where: object
) -> None:
    """Only the head of a new task may keep its initial values, or else a tensor that nothing in a float file may be."""
    optional = [RECOMPUTED.pattern, *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())]
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    tied = {name for pair in ties if not set(missing).issuperset(pair) for name in pair}
    lacking = [name for name in missing if name not in tied and not any(re.search(each, name) for each in optional)]
    if _is_other_task(model, config) or not config.get("architectures"):
        lacking = [name for name in lacking if not _is_head(model, name)]
    if not lacking:
        return
    candidates = [key for key in spare if not (RECOMPUTED.search(key) or ATTENTION_SCALE.search(key))]
    if is_fp8 or candidates:
        beside = f", and has {listed(candidates)}, for which the model has no place" if candidates else ""
        raise Error(
            f"{where} lacks {listed(lacking)}{beside}. Those weights would be random. "
            "Download the model again, or load it with the class and the config that it was saved from."
        )
    warn(f"{where} lacks {listed(lacking)}. Those weights are new, and have their initial values.")


def _is_head(model: Any, name: str) -> bool:
    prefix = getattr(model, "base_model_prefix", "")
    return "pooler" in name or bool(prefix and hasattr(model, prefix) and not name.startswith(f"{prefix}."))


def _is_other_task(model: nn.Module, config: Mapping[str, Any]) -> bool:
    """Remote code may call the same architecture otherwise, so only the part after "For" counts."""
    saved = config.get("architectures")
    if not (isinstance(saved, list) and saved and hasattr(model, "base_model_prefix")):
        return False
    own = next((cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP")), type(model))
    return _task(own.__name__) not in {_task(str(name)) for name in saved}


def _task(name: str) -> str:
    return name.rpartition("For")[2].lower()


def has_other_depth(model: nn.Module, config: Mapping[str, Any]) -> bool:
    return text_option(config, "num_hidden_layers") not in (None, own_option(model, "num_hidden_layers"))


def text_option(config: Mapping[str, Any], key: str) -> Any:
    """Of a config.json's language model."""
    inner = config.get("text_config")
    return inner.get(key, config.get(key)) if isinstance(inner, Mapping) else config.get(key)


def own_option(model: nn.Module, key: str) -> Any:
    config: Any = getattr(model, "config", None)
    return getattr(getattr(config, "text_config", None) or config, key, None)
