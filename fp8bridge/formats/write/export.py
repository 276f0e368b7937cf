"""`export` and `export_tensors`: the whole model, a tensor at a time, as serving engines read it."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge.adapters.protocol import check_recipe
from fp8bridge.errors import Error, NothingToConvertError, listed, warn
from fp8bridge.formats.source import carried_files, carried_tensors
from fp8bridge.formats.source.origin import Origin
from fp8bridge.formats.write import format_choice, lora, transformers_preview
from fp8bridge.formats.write.kv_cache import measured
from fp8bridge.formats.write.serving import ServingWriter
from fp8bridge.io import files, folders
from fp8bridge.io.model_folder import INDEX, ModelFolder
from fp8bridge.parallel import agreement
from fp8bridge.planning import selection, static_scales, targets
from fp8bridge.planning.state import State
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.recipes import STORAGE


class TensorMetadata(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class ExportedTensors(Iterator[tuple[str, Tensor]]):
    """Yields an export's names and tensors, one at a time."""

    def __init__(self, plan: ServingWriter) -> None:
        device = next((each.device for each in plan.state.tensors.values()), None)
        carried = ({key: each.to(device) for key, each in group.items()} for group in plan.carried_tensors())
        self._plan = plan
        self._pairs = (pair for group in itertools.chain(plan.tensors(), carried) for pair in group.items())

    def __next__(self) -> tuple[str, Tensor]:
        return next(self._pairs)

    def metadata(self) -> list[TensorMetadata]:
        """Returns each tensor's name, dtype and shape, in the order in which they come. It reads no weight."""
        return [TensorMetadata(key, each.dtype, tuple(each.shape)) for key, each in self._plan.on_meta().items()]


def export_tensors(model: nn.Module, format: str | None = None, *, recipe: str | None = None) -> ExportedTensors:
    """Yields the names and tensors that `export` writes, one at a time and on the model's device, with no file.

    Every rank of the model's mesh must call it and read it to the end, and each gets whole tensors. A pipeline's stage
    yields its own layers.
    """
    state = _as_served(model, recipe)
    return ExportedTensors(format_choice.planned(state, format and str(format), is_export=True, takes_stage=True))


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    recipe: str | None = None,
    tokenizer: Any = None,
    kv_cache: Iterable[Any] | None = None,
) -> None:
    """Writes a folder for vLLM, SGLang and transformers. Every rank of the model's mesh must call it.

    What the model's source held beside it goes there too: unused tensors, scales, config keys, code and the tokenizer.

    Args:
        format: "compressed-tensors" holds every named recipe, and "fp8" holds "blockwise" or "mxfp8". By default it is
            the first, unless the model came from the second, or only that serves it whole.
        recipe: in which to write float weights. A float model needs it, and one that trains in FP8 has its own.
        tokenizer: a tokenizer or a processor, in place of the source's.
        kv_cache: batches, on which the scales of an FP8 KV cache are measured.
    """
    from rich.progress import track  # it is slow to import

    state = _as_served(model, recipe)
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


def _as_served(model: nn.Module, recipe: str | None) -> State:
    """Returns the state of the model that an engine is to run. The model itself does not change."""
    state = _unwrapped(model)
    chosen = [] if recipe is None else agreement.together(state.mesh, lambda: _weights_for(state, recipe))
    agreement.together(state.mesh, lambda: lora.unwrap(state))
    places = {target.place for target in chosen}
    names = (name for name in state.tensors if name.rpartition(".")[0] in state.modules)
    state.recipes = {name: str(recipe) for name in names if state.place(name) in places}
    return state


def _weights_for(state: State, recipe: str) -> list[Target]:
    """Returns the float weights that get the recipe: those that train in FP8, or else what `prepare` would store."""
    check_recipe(adapters.DEFAULT, "inference", recipe, STORAGE)
    found = targets.find(state.model)
    if not state.schemes:
        with contextlib.suppress(NothingToConvertError):
            reasons = selection.select(state.model, found, selection.Way.STORING, None, None).reasons
            # PEFT's copy of a head stays float, and so must the head.
            return [each for each in found if reasons[each] is None and not each.name.endswith(".original_module")]
        return []
    schemes = {target: scheme for target in found if target.takes_recipe and (scheme := targets.scheme_of(target))}
    for target, scheme in schemes.items():
        if scheme.mode == "inference" and scheme.recipe != recipe:
            raise Error(
                f"{target.name} is stored with {scheme}, so recipe={recipe!r} would round it twice. Leave recipe unset."
            )
    # "weight_only" is also a default, in whose place an FP8 file's own recipe would be written.
    return [target for target, scheme in schemes.items() if scheme.recipe != recipe or recipe == "weight_only"]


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
    unwrapped.mesh, unwrapped.stage = state.mesh, state.stage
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
