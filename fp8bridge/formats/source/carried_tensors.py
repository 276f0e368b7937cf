"""Putting back what a model's source held beside it, and saying what of that is gone or out of date."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats import weight_conversions
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read.model_files import ATTENTION_SCALE, ModelFiles
from fp8bridge.formats.source import accounting, source_names
from fp8bridge.formats.source.origin import Origin, checksum
from fp8bridge.planning.state import plain

_ROWS = 32  # of each tensor, that are compared with the source's
# Files have these on a projection, or on an engine's own layer. They are carried under the attention module itself.
_ON_AN_ENGINES_LAYER = re.compile(r"(?<=self_attn)\.attn(_mqa)?(?=\.[qkv]_scale$)")
_ON_A_PROJECTION = re.compile(r"\.([qkv])_proj\.(?:\1|output)_scale$")
_CACHE_SCALE = re.compile(r"\.[qkv]_scale$")


class CarriedTensors:
    """Finds the source's tensors that the model does not hold. Their values are read only as they are written."""

    def __init__(self, model: nn.Module, origin: Origin, own_keys: Collection[str]) -> None:
        self.origin, self.file = origin, _opened(origin)
        self.keys: dict[str, str] = {}  # for each to be written, the one in the source
        self.lost: dict[str, list[str]] = {}  # by the reason
        self.changed: str | None = None  # a tensor of the model that is no longer the source's
        own_keys = {*own_keys, *_keys_of_model(model, origin.tensors)}
        is_resized = accounting.has_other_depth(model, origin.config)
        for key, expected in origin.tensors.items():
            written = _as_written(key)
            present = next((each for each in (key, *written) if each in self.file.tensors), None)
            if not written:
                self.lose([key], "no serving format has such scales")
            elif is_resized and accounting.IN_A_LAYER.search(key):
                self.lose([key], "the model's number of layers has changed")
            elif present is None or checksum(self.file.read(present)) != expected:
                # Half a layer would be worse than none.
                self.lose(list(origin.tensors), f"its source {origin.folder} is gone, or has changed since the load")
                self.keys = {}
                break
            else:
                self.keys |= {each: present for each in written if each not in own_keys}

    def lose(self, keys: Collection[str], reason: str) -> None:
        if keys:
            self.lost.setdefault(reason, []).extend(keys)
            self.keys = {key: source for key, source in self.keys.items() if key not in keys}

    def cache_scales(self) -> list[str]:
        return list(filter(_CACHE_SCALE.search, self.keys))

    def on_meta(self) -> dict[str, Tensor]:
        return {key: _shaped(key, self.file.tensors[source].to("meta")) for key, source in self.keys.items()}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((key, _shaped(key, self.file.read(source))) for key, source in self.keys.items())

    def compare(self, key: str, tensor: Tensor) -> None:
        """Notes whether one of the model's tensors, as it is written, has changed from the source's."""
        if self.changed is None and key in self.file.tensors and _differs(tensor, self.file.read(key)):
            self.changed = key

    def warn(self) -> None:
        """Warns, once all is written, of what is lost or out of date."""
        for reason, keys in self.lost.items():
            warn(f"{listed(keys)} of the model's source is not written: {reason}.")
        if self.changed is not None and (others := self.keys.keys() - set(self.cache_scales())):
            warn(
                f"The weights have changed since they were loaded, as {self.changed} shows. These were made for the "
                f"earlier ones, and are written as they were: {listed(others)}. "
                "Check the served model's accuracy, and train them again if it has suffered."
            )


def _shaped(key: str, tensor: Tensor) -> Tensor:
    return tensor.reshape(1) if _CACHE_SCALE.search(key) and not tensor.dim() else tensor


def config_keys(model: nn.Module, origin: Origin, written: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of the source's config.json that the model's config has not kept, or that no longer hold."""
    # DeepSeek-V4 says beside its quantization_config that its experts are MXFP4, and ours never are.
    corrected = {"expert_dtype": "fp8"} if accounting.own_option(model, "expert_dtype") == "fp4" else {}
    return _keys_of_source(model, origin, written) | corrected


def _keys_of_source(model: nn.Module, origin: Origin, written: Mapping[str, Any]) -> dict[str, Any]:
    own: Any = vars(model).get("config")
    source = {key: each for key, each in origin.config.items() if key != "quantization_config"}
    if not origin.weight_files or source.get("model_type") != written.get("model_type"):
        return {}
    if hasattr(own, "to_diff_dict"):  # it has turned outdated keys into today's, and left out defaults
        with contextlib.suppress(Exception):
            return {
                k: source[k]
                for k in type(own).from_dict(source).to_dict().keys() & source.keys() - own.to_dict().keys()
            }
        return {}
    return {key: each for key, each in source.items() if key not in written}


def _keys_of_model(model: nn.Module, keys: Collection[str]) -> list[str]:
    """Returns the keys that would fill one of the model's tensors by now, and so overwrite it with the source's."""
    if not keys:
        return []
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    names = {plain(name) for name, _ in tensors}
    found = weight_conversions.sources(model, keys, names, weight_conversions.loading_rules(model, keys))
    return [key for source in found if source.name in names for key in source.all_keys]


def _opened(origin: Origin) -> ModelFiles:
    if origin.tensors or origin.input_scales:
        with contextlib.suppress(Error):
            return source_names.files_of(origin).decode()
    return ModelFiles()


def _as_written(key: str) -> list[str]:
    if key.endswith(".kv_scale"):
        return [key.replace(".kv_scale", f".{part}_scale") for part in "kv"]
    key = _ON_A_PROJECTION.sub(r".\1_scale", _ON_AN_ENGINES_LAYER.sub("", key))
    return [] if ATTENTION_SCALE.search(key) and not _CACHE_SCALE.search(key) else [key]


def _differs(own: Tensor, source: Tensor) -> bool:
    """Returns whether two tensors differ by more than the rounding of a cast, or of the step into FP8, explains."""
    if own.shape != source.shape:
        return True
    if own.dim() == 0 or not own.numel() or not own.is_floating_point():
        return False
    blocks = [each.recipe.weight.block if isinstance(each, FileFp8Tensor) else None for each in (own, source)]
    is_rounded = blocks[0] not in (None, blocks[1])
    ours, theirs = (each[:_ROWS].to(torch.float32).cpu() for each in (own, source))
    step = 2**-3.8 if is_rounded else 2**-7
    return bool(((ours - theirs).abs() > step * theirs.abs() + 2**-12 * theirs.abs().max()).any())
