"""`export`: one rank writes the whole model, a tensor at a time, as serving engines read it."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8bridge import adapters, kernels
from fp8bridge.errors import Error, warn
from fp8bridge.formats import files, folders, serving_formats
from fp8bridge.formats.export_folder import ExportFolder
from fp8bridge.formats.serving_formats import Served
from fp8bridge.formats.state import State, listed
from fp8bridge.kernels.formats import E4M3, PER_TENSOR, Scaled, with_float_scales
from fp8bridge.layers import kinds
from fp8bridge.parallel import collectives, dtensors
from fp8bridge.tensor import blocks
from fp8bridge.tensor.recipes import STORAGE
from fp8bridge.tensor.wrappers import as_floats, is_fp8, unpack


def export(model: nn.Module, path: str | os.PathLike[str], format: str = "compressed-tensors") -> None:
    """Writes FP8 weights and a `config.json` for transformers and vLLM. Every rank of the model's mesh must call it.

    Args:
        format: "compressed-tensors" holds every named recipe, and "fp8" holds "blockwise".
    """
    from rich.progress import track  # it is slow to import

    state = State(model)
    folder = collectives.together(state.mesh, lambda: folders.local_path(path))
    layers, configs = collectives.together(state.mesh, lambda: _plan(state, format))
    is_leader = state.mesh is None or dist.get_rank() == min(collectives.gather_objects(state.mesh, None))
    names = [name for name in state.tensors if not state.is_bookkeeping(name) and not _is_tied_in_config(state, name)]

    def on_the_leader(step: Callable[..., Any], *args: Any) -> Any:
        return collectives.together(state.mesh, lambda: step(*args) if is_leader else None)

    def write(name: str, whole: Tensor) -> None:
        layer = name.removesuffix(".weight")
        writer.add(_served(state, layer, layers[layer], whole, format) if layer in layers else {name: as_floats(whole)})

    with contextlib.ExitStack() as stack, torch.no_grad():
        place = on_the_leader(ExportFolder, folder, configs, stack)
        writer = files.ShardWriter(lambda index: place.new_shard(index))
        for name in track(names, "Exporting", disable=not is_leader):
            on_the_leader(write, name, _masked(state, name))
        on_the_leader(writer.flush)
        on_the_leader(lambda: place.publish(writer.places, writer.total_bytes))


def _plan(state: State, format: str) -> tuple[dict[str, Served], dict[str, Any]]:
    if adapters_left := [name for name in state.tensors if ".lora_" in name or ".base_layer." in name]:
        raise Error(
            f"The model has unmerged LoRA or other adapters ({listed(adapters_left)}). Merge them, or serve them apart."
        )
    if empty := [name for name, each in state.tensors.items() if each.is_meta]:
        raise Error(f"{listed(empty)} is on the meta device. Load the model's weights first.")
    tied, layers = (
        {name.removesuffix(".weight") for pair in state.ties.items() for name in pair if _is_table(state, pair)},
        {},
    )
    for name, scheme in state.schemes.items():
        if kinds.of(state.modules[name]) is kinds.LINEAR and name not in tied:
            backend = adapters.load(scheme.backend)
            layers[name] = Served(backend.served_recipe(scheme), "input" in backend.fixed_amaxes(state.modules[name]))
    if not layers or "" in layers:
        cause = (
            "they cannot hold GPT-2's Conv1D or a convolution. Use fp8bridge.save"
            if state.schemes
            else "call prepare first"
        )
        raise Error(f"Serving formats hold the FP8 nn.Linear layers inside a model, and this has none: {cause}.")
    if state.stage is not None:
        raise Error("This is one stage of a pipeline. Load the whole model, and export that.")
    if attention := [
        name
        for name, each in state.modules.items()
        if any(backend.rounds_attention(each, name) for backend in adapters.concerned_with(each))
    ]:
        warn(f"An export leaves attention's inputs in float, and drops {listed(attention)}.")
    rounded = {name for name, module in state.modules.items() if adapters.rounded_by(module)}
    if left := (state.schemes.keys() | rounded) - layers.keys():
        message = f"Serving formats hold only untied nn.Linear layers in FP8, so {listed(left)} will be float."
        warn(message)
    owners = (
        name.rpartition(".")[0]
        for name, each in state.tensors.items()
        if each.dim() > 1 and not state.is_bookkeeping(name)
    )
    ignored = [
        name for name in dict.fromkeys(owners) if name and name not in layers and not _is_table(state, (f"{name}.",))
    ]
    return layers, _configs(state, serving_formats.config(format, layers, ignored))


def _is_table(state: State, names: tuple[str, ...]) -> bool:
    return any(isinstance(state.modules.get(name.rpartition(".")[0]), nn.Embedding) for name in names)


def _is_tied_in_config(state: State, name: str) -> bool:
    """The loader ties those again. Any other tied tensor is written under each of its names."""
    is_declared = getattr(getattr(state.model, "config", None), "tie_word_embeddings", False)
    return bool(is_declared) and name in state.ties and _is_table(state, (state.ties[name],))


def _configs(state: State, quantization: dict[str, Any]) -> dict[str, Any]:
    own: Any = getattr(state.model, "config", None)
    config = dict(own) if isinstance(own, Mapping) else {}  # as in diffusers
    if hasattr(own, "to_json_string"):
        cls = next(each for each in type(state.model).__mro__ if not _is_made_at_run_time(each))
        dtype = str(next(state.model.parameters()).dtype).removeprefix("torch.")
        config = json.loads(own.to_json_string()) | {"architectures": [cls.__name__], "dtype": dtype}
    for name in ("distributed_config", "torch_dtype"):
        config.pop(name, None)
    generation = getattr(state.model, "generation_config", None)
    configs = {} if generation is None else {"generation_config.json": json.loads(generation.to_json_string())}
    return configs | {"config.json": config | {"quantization_config": quantization}}


def _is_made_at_run_time(cls: type) -> bool:
    return cls.__module__.startswith(("torch.", "abc")) or adapters.is_backends_class(cls)


def _masked(state: State, name: str) -> Tensor:
    whole, mask = dtensors.whole(state.tensors[name]), state.tensors.get(name.removesuffix("weight") + adapters.MASK)
    return whole if mask is None else whole * dtensors.whole(mask).to(whole.device)


def _served(state: State, layer: str, served: Served, whole: Tensor, format: str) -> dict[str, Tensor]:
    """The codes are those that the model multiplies by, wherever the format can hold their scales."""
    module, cast = state.modules[layer], STORAGE[served.recipe].weight
    amaxes = adapters.load(state.schemes[layer].backend).fixed_amaxes(module)
    matrix: Scaled | None = None
    if is_fp8(whole):
        matrix = (
            blocks.coarsen(with_float_scales(unpack(whole)), cast.block) if unpack(whole).codes.dtype == E4M3 else None
        )
    elif "weight" in amaxes:
        matrix = kernels.encode(whole, amaxes["weight"].to(whole.device, torch.float32).reshape(-1, 1), cast)
    elif (trained := getattr(module, "fp8_recipe", None)) and (own := trained.output.b):
        cast = own if (own.block, own.dtype) == (cast.block, cast.dtype) else cast
    codes, scale, block = matrix or kernels.quantize(as_floats(whole), cast)
    if not scale.isfinite().all():
        raise Error(f"The weight of {layer} holds NaN or inf. Export a checkpoint from before the run diverged.")
    tensors = {"weight": codes, serving_formats.SCALE_NAMES[format]: scale.reshape(1) if block == PER_TENSOR else scale}
    if served.is_static:
        tensors["input_scale"] = amaxes["input"].float().reshape(1).clamp(min=cast.least_amax) / torch.finfo(E4M3).max
    return {f"{layer}.{key}": value for key, value in tensors.items()}
