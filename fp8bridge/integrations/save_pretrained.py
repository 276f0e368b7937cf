"""`save_pretrained` cannot write a stored FP8 weight."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fp8bridge import records
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.source import carried_files, carried_tensors
from fp8bridge.formats.write import format_choice
from fp8bridge.formats.write.writer import FileWriter
from fp8bridge.integrations import safetensors_files
from fp8bridge.io.model_folder import ModelFolder
from fp8bridge.parallel import agreement, dtensors, zero
from fp8bridge.patches.ledger import Edit, Patch, with_attributes
from fp8bridge.planning import targets
from fp8bridge.planning.state import State, plain
from fp8bridge.tensor.wrappers import is_fp8


def has_stored_weights(model: Any, only_ours: bool = False) -> bool:
    """Unless another quantizer loaded the model and so saves it. `only_ours`: those that `prepare` has stored."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not type(quantizer).__module__.startswith("fp8bridge."):
        return False
    in_fp8 = (each for each in targets.find(model) if is_fp8(dtensors.local_part(each.weight)))
    return any(targets.was_stored(each) or not only_ours for each in in_fp8)


def _pickles(call: inspect.BoundArguments) -> bool:
    """Which upstream can do with the weights that torchao has made by itself."""
    return not call.arguments.get("safe_serialization", True)


def _writes_here(state: State, call: inspect.BoundArguments) -> bool:
    return bool(call.arguments.get("is_main_process", True)) and (state.mesh is None or dist.get_rank() == 0)


def _save_safely(upstream: Callable[..., Any], call: inspect.BoundArguments, writer: FileWriter) -> None:
    """Upstream overwrites one file after another. Here it writes a draft, which then replaces the folder's model."""
    given = call.arguments
    folder = Path(given["save_directory"]).absolute()
    if given.get("push_to_hub"):  # it would name the repository after the draft
        given["kwargs"] = {"repo_id": folder.name} | given.get("kwargs", {})
    with ModelFolder(folder, given.get("variant")) as place:
        carried_files.add_to_saved(place, writer.origin)
        given["save_directory"] = str(place.draft)
        upstream(*call.args, **call.kwargs)
        place.publish()


def _all_tensors(writer: FileWriter, is_leader: bool) -> dict[str, Any]:
    tensors = {key: each.cpu() for group in writer.tensors(is_leader) for key, each in group.items()}
    rest = agreement.together(writer.state.mesh, lambda: list(writer.carried_tensors()) if is_leader else [])
    return tensors | {key: each for group in rest for key, each in group.items()}


def _add_carried_floats(model: Any, call: inspect.BoundArguments) -> None:
    """To the state dict of a model that trains in FP8, or has been made float again."""
    source = records.of(model).origin
    if source is None or not source.tensors or getattr(model, "hf_quantizer", None) is not None:
        return
    given = call.arguments.get("state_dict")
    if not (tensors := dict(model.state_dict() if given is None else given)):
        return  # this rank writes nothing
    rest = carried_tensors.CarriedTensors(model, source, tensors)
    rest.lose(rest.cache_scales(), "a float model's folder has no scales")
    for key, each in tensors.items():
        if type(each) is Tensor and not each.is_meta:
            rest.compare(key, each)
    floats = {
        key: each.to(model.dtype) if isinstance(each, FileFp8Tensor) else each.clone() for key, each in rest.tensors()
    }
    rest.warn()
    call.arguments["state_dict"] = tensors | floats


def _transformers_edits() -> list[Edit]:
    from transformers.modeling_utils import PreTrainedModel

    upstream = PreTrainedModel.save_pretrained
    signature = inspect.signature(upstream)

    @functools.wraps(upstream)
    def save(model: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(model, *args, **kwargs)
        saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
        if saves_adapter or call.arguments.get("distributed_checkpoint"):
            return upstream(model, *args, **kwargs)
        if call.arguments.get("state_dict") == {} and zero.manages(model):  # Trainer then saves only the config
            return upstream(model, *args, **kwargs)
        if not has_stored_weights(model, _pickles(call)):
            _add_carried_floats(model, call)
            return upstream(*call.args, **call.kwargs)
        with zero.full_shapes(model) if call.arguments.get("state_dict") else contextlib.nullcontext():
            return save_stored(model, call)

    def save_stored(model: Any, call: inspect.BoundArguments) -> Any:
        state = State(model)
        if given := call.arguments.get("state_dict"):  # Trainer gathers one, and saves it on one rank
            state.use({plain(key): each for key, each in given.items()})
        plan, is_leader = format_choice.planned(state, None, is_export=False), _writes_here(state, call)
        tensors = _all_tensors(plan, is_leader)
        unknown = carried_tensors.config_keys(model, plan.origin, {"model_type": model.config.model_type})
        call.arguments |= {"state_dict": tensors}
        if "save_original_format" in signature.parameters:
            call.arguments["save_original_format"] = False  # they have those names already
        with (
            with_attributes(model, hf_quantizer=None, hf_device_map=None),
            with_attributes(
                model.config, **unknown | {"quantization_config": plan.config(), "distributed_config": None}
            ),
        ):
            return agreement.together(state.mesh, lambda: _save_safely(upstream, call, plan) if is_leader else None)

    return [Edit(PreTrainedModel, "save_pretrained", save)]


def _diffusers_edits() -> list[Edit]:
    from diffusers.configuration_utils import FrozenDict
    from diffusers.models.modeling_utils import ModelMixin

    upstream = ModelMixin.save_pretrained

    @functools.wraps(upstream)
    def save(model: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(upstream).bind(model, *args, **kwargs)
        if not has_stored_weights(model, _pickles(call)):
            return upstream(model, *args, **kwargs)
        state = State(model)
        writer = format_choice.planned(state, None, is_export=False)
        config = FrozenDict({**model.config, "quantization_config": writer.config()})
        is_leader = _writes_here(state, call)
        tensors = _all_tensors(writer, is_leader)
        with with_attributes(model, hf_quantizer=None, state_dict=lambda: tensors, _internal_dict=config):
            return agreement.together(state.mesh, lambda: _save_safely(upstream, call, writer) if is_leader else None)

    return [Edit(ModelMixin, "save_pretrained", save)]


TRANSFORMERS = Patch(
    name="transformers-save-pretrained",
    module="transformers.modeling_utils",
    errors=safetensors_files.SAFETENSORS.errors,
    edits=_transformers_edits,
)
DIFFUSERS = Patch(
    name="diffusers-save-pretrained",
    module="diffusers.models.modeling_utils",
    errors=TRANSFORMERS.errors,
    edits=_diffusers_edits,
)
