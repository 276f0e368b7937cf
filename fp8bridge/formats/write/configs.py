"""The config files of a folder that we write."""

import json
from collections.abc import Mapping
from typing import Any

from fp8bridge.engines import vllm
from fp8bridge.formats.source import carried_tensors, source_names
from fp8bridge.formats.source.origin import Origin
from fp8bridge.formats.write import transformers_preview
from fp8bridge.planning.state import State


def is_diffusers(model: object) -> bool:
    return hasattr(type(model), "register_to_config")


def weights_stem(model: object) -> str:
    """Returns how the names of the weight files start that the model's library looks for."""
    return "diffusion_pytorch_model" if is_diffusers(model) else "model"


def of(state: State, origin: Origin) -> dict[str, Any]:
    """Returns a model's configs by the names of their files, without a `quantization_config`."""
    model: Any = state.model
    own = getattr(model, "config", None)
    if is_diffusers(model):
        config = json.loads(model.to_json_string())
    elif hasattr(own, "to_json_string"):
        config = _of_transformers(state, origin)
    else:
        config = dict(own) if isinstance(own, Mapping) else {}
    for part in _parts(config):
        for name in ("distributed_config", "quantization_config", "_name_or_path"):
            part.pop(name, None)
    generation = getattr(model, "generation_config", None)
    configs = {} if generation is None else {"generation_config.json": json.loads(generation.to_json_string())}
    return configs | {"config.json": config}


def _of_transformers(state: State, origin: Origin) -> dict[str, Any]:
    model: Any = state.model
    if (config := source_names.config(model.config, origin)) is None:
        config = json.loads(model.config.to_json_string())
        config |= carried_tensors.config_keys(model, origin, config)
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    config |= {"architectures": [transformers_preview.own_class(model).__name__], "dtype": dtype}
    has_own_head = transformers_preview.has_own_head(state)
    for part in _parts(config):
        part |= {key: dtype for key in ("dtype", "torch_dtype") if part.get(key)}
        if has_own_head and (part is config or "tie_word_embeddings" in part):  # vLLM would drop the head
            part["tie_word_embeddings"] = False
    if "expert_dtype" in config or model.config.model_type in vllm.FAMILIES_WITH_EXPERT_DTYPE:
        config["expert_dtype"] = "fp8"  # ours are never MXFP4
    return config


def _parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [config, *(each for each in config.values() if isinstance(each, dict))]
