"""The model of a source, on the meta device: by its config, or for a single file, by its tensors' names and shapes."""

import collections
import importlib
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge._torch.modules import own_children, own_parameters
from fp8bridge.errors import Error
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.source.accounting import IN_A_LAYER
from fp8bridge.io import files
from fp8bridge.kernels.scaling import FLOAT_DTYPES

_LOOKED_UP = re.compile(r"emb(ed(ding)?s?)?(_tokens|_positions)?(\.\d+)?$|relative_attention_bias|norm|codebook")
_DENOISER = "model.diffusion_model."  # in a file that holds a whole pipeline


def from_config(folder: Path, tensors: Mapping[str, Tensor]) -> nn.Module:
    """It runs no code of the folder's."""
    config = files.read_json(folder / "config.json")
    library = "diffusers" if "_class_name" in config else "transformers"
    if library == "transformers" and not config.get("architectures"):
        raise Error(f'{folder / "config.json"} names no class. Add one, as in "architectures": ["LlamaForCausalLM"].')
    try:
        package = importlib.import_module(library)
    except ImportError as error:
        raise Error(f"{folder} holds a model of {library}, which is missing ({error}). Install it.") from error
    try:
        with torch.device("meta"):
            if library == "diffusers":
                return _of_diffusers(package, config, float_dtype(tensors))
            return _of_transformers(package, config, float_dtype(tensors))
    except Exception as error:  # a config may fail a constructor in any way
        raise Error(
            f"{library} cannot build the model of {folder / 'config.json'}: {error!r}. Upgrade {library}. For a model "
            "with code of its own, load it with an Fp8Config, and call fp8bridge.export."
        ) from error


def float_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """That of most of a file's floats."""
    counts = collections.Counter[torch.dtype]()
    for each in (each for each in tensors.values() if each.dtype in FLOAT_DTYPES):
        counts[each.dtype] += each.numel()
    return counts.most_common(1)[0][0] if counts else torch.bfloat16


def _of_diffusers(diffusers: Any, config: dict[str, Any], dtype: torch.dtype) -> nn.Module:
    own = {key: value for key, value in config.items() if key != "quantization_config"}
    model: nn.Module = getattr(diffusers, config["_class_name"]).from_config(own)
    return nn.Module.to(model, dtype)  # its own `to` warns of the layers that it keeps in fp32


def _of_transformers(transformers: Any, saved: dict[str, Any], dtype: torch.dtype) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:  # it takes only files, and none with a byte order mark
        Path(folder, "config.json").write_text(json.dumps(saved))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    declared = getattr(config, "dtype", None)
    options = {"dtype": declared if declared in FLOAT_DTYPES else dtype}
    name = str(saved["architectures"][0])
    if name.endswith("ForCausalLM") and not hasattr(transformers, name):  # remote code may call it otherwise
        model: nn.Module = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False, **options)
    else:
        model = getattr(transformers, name)._from_config(config, **options)
    return model


def from_keys(tensors: Mapping[str, Tensor]) -> nn.Module:
    """A matrix is taken for a linear layer only where it cannot well be an embedding."""
    model, dtype = nn.Module(), float_dtype(tensors)
    prefix = _DENOISER if any(key.startswith(_DENOISER) for key in tensors) else ""
    layers = {key.removesuffix(".weight") for key in tensors if _is_linear(key, tensors, prefix)}
    for key, each in tensors.items():
        (*path, leaf), module = key.split("."), model
        for depth, name in enumerate(path, 1):
            if name not in own_children(module):
                layer = ".".join(path[:depth])
                own_children(module)[name] = _linear(tensors[f"{layer}.weight"]) if layer in layers else Other()
            module = own_children(module)[name]
        empty = torch.empty(each.shape, dtype=dtype if isinstance(each, FileFp8Tensor) else each.dtype, device="meta")
        own_parameters(module)[leaf] = nn.Parameter(empty, requires_grad=False)
    return model


class Other(nn.Module):
    """Any module of a single file that is not known to be linear."""


def _linear(weight: Tensor) -> nn.Linear:
    return nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")


def _is_linear(key: str, tensors: Mapping[str, Tensor], prefix: str) -> bool:
    layer = key.removesuffix(".weight")
    if layer == key or tensors[key].dim() != 2 or _LOOKED_UP.search(layer.rpartition(".")[2]):
        return False
    if isinstance(tensors[key], FileFp8Tensor):
        return True
    is_in_block = IN_A_LAYER.search(layer) is not None and not _LOOKED_UP.search(layer)
    return key.startswith(prefix) and (f"{layer}.bias" in tensors or is_in_block)
