"""`export` and `export_tensors`: the whole model, a tensor at a time, as serving engines read it."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge.adapters.protocol import check_recipe
from fp8bridge.errors import Error, listed
from fp8bridge.formats.conventions.comfyui import COMFYUI
from fp8bridge.formats.write import format_choice, lora, towers
from fp8bridge.formats.write import kv_cache as cache
from fp8bridge.formats.write.destinations import Destination, FileDestination, FolderDestination
from fp8bridge.formats.write.serving import ServingWriter
from fp8bridge.formats.write.writer import FileWriter
from fp8bridge.io import folders, single_file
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

    def __init__(self, plan: FileWriter) -> None:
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
    """Writes a model for the programs that serve it. Every rank of the model's mesh must call it.

    What the model's source held beside it goes there too: unused tensors, scales, config keys, code and the tokenizer.

    Args:
        path: a folder, or for ComfyUI a file that ends in ".safetensors".
        format: for vLLM, SGLang and transformers, "compressed-tensors" holds every named recipe, and "fp8" holds
            "blockwise" or "mxfp8". By default it is the first, unless the model came from the second, or only that
            serves it whole. A diffusers model gets "diffusers", and a single file "comfyui".
        recipe: in which to write float weights. A float model needs it, and one that trains in FP8 has its own.
        tokenizer: a tokenizer or a processor, in place of the source's.
        kv_cache: batches, on which the scales of an FP8 KV cache are measured.
    """
    from rich.progress import track  # it is slow to import

    state = _as_served(model, recipe)
    target = agreement.together(state.mesh, lambda: folders.local_path(path))
    format = str(format) if format else COMFYUI if target.suffix == single_file.SUFFIX else None
    agreement.together(state.mesh, lambda: _check_target(target, format, tokenizer, kv_cache))
    plan = format_choice.planned(state, format, is_export=True, measures_cache=kv_cache is not None)
    if kv_cache is not None:
        amaxes = cache.measured(state, kv_cache)
        assert isinstance(plan, ServingWriter), "only a language model has a cache, and its format is checked"
        if not plan.has_cache_scales():  # else it has been said
            agreement.together(state.mesh, lambda: cache.warn_of_readers(state))
        plan.use_cache_amaxes(amaxes)
    destination: Destination = agreement.together(
        state.mesh, lambda: FileDestination(target) if format == COMFYUI else FolderDestination(target, plan, tokenizer)
    )
    is_leader = state.mesh is None or dist.get_rank() == min(agreement.gather_objects(state.mesh, None))

    def on_the_leader(step: Callable[..., None], *args: Any) -> None:
        agreement.together(state.mesh, lambda: step(*args) if is_leader else None)

    def finish() -> None:
        for group in plan.carried_tensors():
            destination.add(group)
        destination.publish()
        stack.close()

    with contextlib.ExitStack() as stack:
        on_the_leader(destination.open, stack)
        for group in track(plan.tensors(is_leader), "Exporting", len(plan.groups), disable=not is_leader):
            on_the_leader(destination.add, group)
        on_the_leader(finish)


def _check_target(target: Path, format: str | None, tokenizer: Any, kv_cache: Any) -> None:
    if (format == COMFYUI) != (target.suffix == single_file.SUFFIX):
        wanted = f"a file that ends in {single_file.SUFFIX}" if format == COMFYUI else "a folder"
        raise Error(f"format={format!r} is written as {wanted}. Pass such a path.")
    if format == COMFYUI and (tokenizer is not None or kv_cache is not None):
        raise Error("A single file holds no tokenizer, and no scales of a KV cache. Leave them unset.")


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
    if not state.schemes:
        in_towers = towers.modules_of(state.model)
        # A layer of which PEFT trains a float copy stays float when the adapter is off, too.
        found = [
            each for each in selection.stored_by_default(state.model) if not each.name.endswith(".original_module")
        ]
        return [each for each in found if each.module not in in_towers]
    found = targets.find(state.model)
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
