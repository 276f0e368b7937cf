"""`export` and `export_tensors`: the whole model, a tensor at a time, as serving engines read it."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats.source import carried_files, carried_tensors
from fp8bridge.formats.source.origin import Origin
from fp8bridge.formats.write import format_choice, transformers_preview
from fp8bridge.formats.write.kv_cache import measured
from fp8bridge.formats.write.serving import ServingWriter
from fp8bridge.io import files, folders
from fp8bridge.io.model_folder import INDEX, ModelFolder
from fp8bridge.parallel import agreement
from fp8bridge.planning import static_scales
from fp8bridge.planning.state import State


def export_tensors(model: nn.Module, format: str | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yields the names and tensors that `export` writes, one at a time and on the model's device, with no file.

    Every rank of the model's mesh must call it and read it to the end, and each gets whole tensors.
    """
    plan = format_choice.planned(state := _unwrapped(model), format and str(format), is_export=True)
    device = next((each.device for each in state.tensors.values()), None)
    carried = ({key: each.to(device) for key, each in group.items()} for group in plan.carried_tensors())
    return (pair for group in itertools.chain(plan.tensors(), carried) for pair in group.items())


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    tokenizer: Any = None,
    kv_cache: Iterable[Any] | None = None,
) -> None:
    """Writes a folder for vLLM, SGLang and transformers. Every rank of the model's mesh must call it.

    What the model's source held beside it goes there too: unused tensors, scales, config keys, code and the tokenizer.

    Args:
        format: "compressed-tensors" holds every named recipe, and "fp8" holds "blockwise" or "mxfp8". By default it is
            the first, unless the model came from the second, or only that serves it whole.
        tokenizer: a tokenizer or a processor, in place of the source's.
        kv_cache: batches, on which the scales of an FP8 KV cache are measured.
    """
    from rich.progress import track  # it is slow to import

    state = _unwrapped(model)
    folder = agreement.together(state.mesh, lambda: folders.local_path(path))
    plan = format_choice.planned(state, format and str(format), is_export=True, measures_cache=kv_cache is not None)
    if kv_cache is not None:
        plan.use_cache_amaxes(measured(state, kv_cache))
    configs = agreement.together(state.mesh, lambda: _first_configs(state, plan))
    is_leader = state.mesh is None or dist.get_rank() == min(agreement.gather_objects(state.mesh, None))

    def on_the_leader(step: Callable[..., Any], *args: Any) -> Any:
        return agreement.together(state.mesh, lambda: step(*args) if is_leader else None)

    def begin() -> None:
        stack.enter_context(place)
        for name, content in configs.items():
            place.write_json(name, content)
        place.check_config()
        carried_files.add_to_export(place, state.model, plan.origin, tokenizer)

    def finish() -> None:
        for group in plan.carried_tensors():
            writer.add(group)
        writer.flush()
        place.write_json("config.json", configs["config.json"] | {"quantization_config": plan.config()})
        place.write_index(INDEX, writer.sizes)
        place.publish()
        stack.close()

    place = ModelFolder(folder)
    writer = files.ShardWriter(lambda n: place.draft / f"model-{n:05}-{place.token}.safetensors", files.FILE_BYTES)
    with contextlib.ExitStack() as stack:
        on_the_leader(begin)
        for group in track(plan.tensors(is_leader), "Exporting", len(plan.groups), disable=not is_leader):
            on_the_leader(writer.add, group)
        on_the_leader(finish)


def _unwrapped(model: nn.Module) -> State:
    """Returns the state of the model inside any wrapper, because a loader knows only that, under its own names."""
    state = State(model)
    if static_scales.check_on_all_ranks(state.model, state.mesh):
        state.refresh()
    inner = next((each for each in state.model.modules() if _is_loadable(each)), state.model)
    if inner is state.model:
        return state
    own = set(map(id, inner.state_dict(keep_vars=True).values()))
    outside = [name for name, each in state.tensors.items() if id(each) not in own]
    if outside:
        raise Error(
            f"The {type(state.model).__name__} holds {listed(outside)} beside its {type(inner).__name__}, "
            "which no loader would find. Export the inner model, and save the rest by itself."
        )
    unwrapped = State(inner)
    unwrapped.mesh = state.mesh
    return unwrapped


def _is_loadable(module: nn.Module) -> bool:
    """Returns whether a loader can build the module. It asks the class, since a wrapper may hand on attributes."""
    return any(hasattr(type(module), name) for name in ("base_model_prefix", "register_to_config"))


def _first_configs(state: State, plan: ServingWriter) -> dict[str, Any]:
    if hasattr(state.model, "save_config"):
        warn("diffusers cannot load an export. For a folder that it loads, call model.save_pretrained.")
    configs = configs_of(state, plan.origin)
    configs["config.json"]["quantization_config"] = plan.config()
    return configs


def configs_of(state: State, origin: Origin) -> dict[str, Any]:
    """Returns a model's configs by the names of their files, without a `quantization_config`."""
    own: Any = getattr(state.model, "config", None)
    config = dict(own) if isinstance(own, Mapping) else {}
    if hasattr(own, "to_json_string"):
        cls = transformers_preview.own_class(state.model)
        dtype = str(next(state.model.parameters()).dtype).removeprefix("torch.")
        config = json.loads(own.to_json_string()) | {"architectures": [cls.__name__], "dtype": dtype}
    config |= carried_tensors.config_keys(state.model, origin, config)
    for part in (config, *(each for each in config.values() if isinstance(each, dict))):
        for name in ("distributed_config", "torch_dtype", "quantization_config"):
            part.pop(name, None)
        if part.get("tie_word_embeddings") and transformers_preview.has_own_head(state):  # vLLM would drop the head
            part["tie_word_embeddings"] = False
    generation = getattr(state.model, "generation_config", None)
    configs = {} if generation is None else {"generation_config.json": json.loads(generation.to_json_string())}
    return configs | {"config.json": config}
