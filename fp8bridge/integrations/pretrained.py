"""What loading with an `Fp8Config` is, in transformers and in diffusers alike.

The model is prepared while it is still on the meta device, and its FP8 weights are filled from the file. All other
tensors go to the library's own loader, which gets the values of an FP8 one when it casts that to the model's dtype.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8bridge import patches, preparing
from fp8bridge.errors import Error, NothingToConvertError
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read.reader import FileReader
from fp8bridge.kernels import devices
from fp8bridge.kernels.scaling import has_finite_scales
from fp8bridge.layers.offloading import write_fp8
from fp8bridge.parallel import agreement, dtensors
from fp8bridge.planning import selection, targets
from fp8bridge.planning.plan import ConversionPlan, Request
from fp8bridge.tensor.wrappers import unpack

_NOT_IN_FILE = "the model's file has no such weight"


def check_patch(name: str) -> None:
    """The patch for a library's plain loads is also what hands a file to our quantizer."""
    if (state := patches.state_of(patches.REGISTRY[name]))[0] != "active":
        raise Error(f"Fp8Config needs the patch {name}: {state[1] or state[0]}. Take it out of FP8BRIDGE_DISABLE.")


def prepare_for_training(model: nn.Module, config: Any) -> None:
    preparing.apply(model, preparing.planned(model, _request(config, None)))


def stored_names(reader: FileReader, config: Any) -> set[str]:
    """For planning a device map. It changes nothing."""
    model, by_file = reader.model, _request(config, reader).by_file
    chosen = selection.select(model, targets.find(model), selection.Way.STORING, config.skip, config.include, by_file)
    return {key for target, reason in chosen.reasons.items() if reason is None for key in target.keys}


@torch.inference_mode(False)
@torch.no_grad()
def store(
    reader: FileReader,
    config: Any,
    device_of: Callable[[str], Any],
    offload_folder: Any,
    track: Callable[..., Any] = iter,
) -> tuple[set[str], dict[str, Any], dict[str, Any]]:
    """Returns the names that are filled, the tensors that are left to the loader, and an index of those on disk."""
    model, request, where = reader.model, _request(config, reader), reader.file.where

    def check(plan: ConversionPlan) -> None:
        for target in plan.convert:
            name, device = target.keys[0], device_of(target.keys[0])
            if request.by_file.get(target.place) == _NOT_IN_FILE:
                raise Error(f"include= matches {name}, which {where} lacks. Remove the pattern.")
            if device == "disk" and offload_folder is None:
                raise Error(
                    f"The device_map puts {name} on disk, where it needs a file of its own. Pass offload_folder=."
                )
            if str(device).startswith("mps"):
                devices.check_has_float8(torch.device(device))
        reader.check(plan.schemes_by_place())

    try:
        plan = preparing.planned(model, request, check)
    except NothingToConvertError as error:
        raise NothingToConvertError(f"{error} Or load {where} without an Fp8Config.") from None
    preparing.apply(model, plan, config.recipe)
    stored = {key for target in plan.convert for key in target.keys}
    names, rest, on_disk = [name for name in reader.sources if name in stored], dict(reader.file.tensors), {}
    for name in (name for name in names if device_of(name) != "disk"):
        reader.reserve(name, device_of(name))
    broken: list[str] = []
    for name in track(names):
        for key in reader.sources[name].all_keys:
            rest.pop(key, None)
        reader.fill(name, "cpu" if (device := device_of(name)) == "disk" else device)
        weight = reader.target(name)
        if not isinstance(reader.found[name], FileFp8Tensor) and not has_finite_scales(
            unpack(dtensors.local_part(weight))
        ):
            broken.append(name)
        if device == "disk":
            on_disk[name] = write_fp8(weight, name, Path(offload_folder))
            reader.replacer.replace(*reader.place(name), weight.to("meta"))
    agreement.together(plan.job.mesh, lambda: _refuse_nan(broken, where))
    for name, source in reader.sources.items():  # made together with one that is stored
        rest |= {name: reader.read(name)} if name not in stored and source.all_keys[0] not in rest else {}
    for target in plan.convert:
        vars(target.weight)["_is_hf_initialized"] = True
    return stored, rest, on_disk


def _request(config: Any, reader: FileReader | None) -> Request:
    by_file = reader.decisions(targets.find(reader.model), _NOT_IN_FILE) if reader else {}
    return Request(**config.options(), by_file=by_file)


def _refuse_nan(names: list[str], where: object) -> None:
    if names:
        raise Error(f"{names[0]} in {where} holds NaN or inf. Load finite weights, or pass the layer in skip=.")
