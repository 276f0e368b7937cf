"""`export` and `export_tensors`: the whole model, a tensor at a time, as serving engines read it."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from fp8bridge.errors import warn
from fp8bridge.formats import serving
from fp8bridge.formats.serving import Serving
from fp8bridge.io import files, folders, side_files
from fp8bridge.io.model_folder import INDEX, ModelFolder
from fp8bridge.parallel import agreement
from fp8bridge.planning.state import State
from fp8bridge.versions import VERSION


def export_tensors(model: nn.Module, format: str = "compressed-tensors") -> Iterator[tuple[str, Tensor]]:
    """The names and tensors that `export` writes, one at a time and on the model's device, with no file.

    Every rank of the model's mesh must call it and read it to the end, and each gets whole tensors.
    """
    serving = _planned(State(model), format)
    return (pair for group in serving.tensors() for pair in group.items())


def export(model: nn.Module, path: str | os.PathLike[str], format: str = "compressed-tensors") -> None:
    """Writes a folder for transformers and vLLM. Every rank of the model's mesh must call it.

    Args:
        format: "compressed-tensors" holds every named recipe, and "fp8" holds "blockwise" or "mxfp8".
    """
    from rich.progress import track  # it is slow to import

    state = State(model)
    folder = agreement.together(state.mesh, lambda: folders.local_path(path))
    serving = _planned(state, format)
    configs = agreement.together(state.mesh, lambda: _configs(state, serving.config))
    is_leader = state.mesh is None or dist.get_rank() == min(agreement.gather_objects(state.mesh, None))

    def on_the_leader(step: Callable[..., Any], *args: Any) -> Any:
        return agreement.together(state.mesh, lambda: step(*args) if is_leader else None)

    def begin() -> None:
        stack.enter_context(place)
        for name, content in configs.items():
            place.write_json(name, content)
        place.check_config()
        place.add_side_files(side_files.of(state.model))

    def finish() -> None:
        writer.flush()
        metadata = {"total_size": writer.total_bytes, "fp8bridge": VERSION}
        place.write_json(INDEX, {"metadata": metadata, "weight_map": writer.places})
        place.publish()
        stack.close()

    place = ModelFolder(folder)
    writer = files.ShardWriter(lambda index: place.draft / f"model-{index + 1:05}-{place.token}.safetensors")
    with contextlib.ExitStack() as stack:
        on_the_leader(begin)
        for group in track(serving.tensors(is_leader), "Exporting", len(serving.groups), disable=not is_leader):
            on_the_leader(writer.add, group)
        on_the_leader(finish)


def _planned(state: State, format: str) -> Serving:
    return agreement.together(state.mesh, lambda: Serving(state, str(format)))


def _configs(state: State, quantization: dict[str, Any] | None) -> dict[str, Any]:
    own: Any = getattr(state.model, "config", None)
    config = dict(own) if isinstance(own, Mapping) else {}
    if hasattr(own, "to_json_string"):
        cls = serving.own_class(state.model)
        dtype = str(next(state.model.parameters()).dtype).removeprefix("torch.")
        config = json.loads(own.to_json_string()) | {"architectures": [cls.__name__], "dtype": dtype}
    elif hasattr(state.model, "save_config"):
        warn("diffusers cannot load an export. For a folder that it loads, call model.save_pretrained.")
    for part in (config, *(each for each in config.values() if isinstance(each, dict))):
        for name in ("distributed_config", "torch_dtype", "quantization_config"):
            part.pop(name, None)
        if part.get("tie_word_embeddings") and serving.has_own_head(state):  # vLLM would drop the head
            part["tie_word_embeddings"] = False
    generation = getattr(state.model, "generation_config", None)
    configs = {} if generation is None else {"generation_config.json": json.loads(generation.to_json_string())}
    return configs | {"config.json": config | ({"quantization_config": quantization} if quantization else {})}
