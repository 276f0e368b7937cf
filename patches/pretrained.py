"""What loading with an `Fp8Config` is, in transformers and in diffusers alike.

The model is prepared while it is still on the meta device, and its FP8 weights are filled from the file. All other
tensors go to the library's own loader, which gets the values of an FP8 one when it casts that to the model's dtype.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8bridge._torch.modules import own_parameters
from fp8bridge.errors import Error, NothingToConvertError
from fp8bridge.formats import conventions, filling
from fp8bridge.formats.coded import Coded
from fp8bridge.formats.importing import Contents
from fp8bridge.formats.published import Published
from fp8bridge.kernels.formats import has_finite_scales
from fp8bridge.parallel import collectives, dtensors
from fp8bridge.patches import preparing
from fp8bridge.patches.accelerate import disk_offload
from fp8bridge.planning import selection, targets
from fp8bridge.planning.reasons import Skip, Way
from fp8bridge.planning.request import Request
from fp8bridge.tensor.wrappers import unpack

_NOT_IN_FILE = "the model's file has no such weight"
_SCALE = re.compile(r"(weight_scale(_inv)?|scale_weight|weight_quantizer\._scale)$")


def request_of(config: Any) -> Request:
    return Request(config.backend, mode=config.mode, recipe=config.recipe, skip=config.skip, include=config.include)


def merged(from_file: Any, given: Any, upstream: Callable[..., Any]) -> Any:
    """The caller's `Fp8Config` wins over the file's config. What is not FP8 is refused before its download."""
    if getattr(given, "quant_method", None) != conventions.OWN_METHOD:
        return upstream(from_file, given)
    conventions.of(from_file if isinstance(from_file, dict) else from_file.to_dict(), "The model")
    return given


def scales_would_be_dropped(model: nn.Module, file: Published) -> bool:
    """By a loader that knows of no quantization. A model with layers of its own for those scales reads them."""
    return bool(conventions.scale_keys(file.raw)) and not any(map(_SCALE.search, model.state_dict()))


def opened(paths: Sequence[Any] | None) -> Published | None:
    """For a look at files that may be none of our business, whose faults are the loader's to report."""
    try:
        return Published(paths) if paths and all(str(each).endswith(".safetensors") for each in paths) else None
    except Error:
        return None


class Loading:
    """For mode="inference"."""

    def __init__(self, model: nn.Module, config: Any, contents: Contents) -> None:
        self.model, self.contents, self.found = model, contents, targets.find(model)
        by_file: dict[filling.Place, str | None] = {}
        tied = {id(target.matrix): self._in_file(target) for target in self.found if self._in_file(target)}
        for target in self.found:
            place, name = (target.module, target.parameter), self._in_file(target) or tied.get(id(target.matrix))
            if name is None or contents.found[name].shape != target.shape:
                by_file[place] = _NOT_IN_FILE
            elif isinstance(contents.found[name], Coded):
                by_file[place] = None if self._in_file(target) else Skip.FLOAT_IN_FILE
            elif contents.has_fp8:
                by_file[place] = Skip.FLOAT_IN_FILE
        self.request = dataclasses.replace(request_of(config), by_file=by_file)

    def _names(self, target: targets.Target) -> list[str]:
        return [f"{path}.{target.parameter}".lstrip(".") for path in target.paths]

    def _in_file(self, target: targets.Target) -> str | None:
        return next((name for name in self._names(target) if name in self.contents.found), None)

    def stored_names(self) -> set[str]:
        """For planning a device map. It changes nothing."""
        request = self.request
        chosen = selection.select(self.model, self.found, Way.STORING, request.skip, request.include, request.by_file)
        return {name for target, reason in chosen.reasons.items() if reason is None for name in self._names(target)}

    @torch.inference_mode(False)
    @torch.no_grad()
    def store(
        self, device_of: Callable[[str], Any], offload_folder: Any, track: Callable[..., Any] = iter
    ) -> tuple[set[str], dict[str, Any], dict[str, Any]]:
        """Returns the names that are filled, the tensors that are left to the loader, and an index of those on disk."""
        contents = self.contents
        try:
            plan = preparing.planned(self.model, self.request)
        except NothingToConvertError as error:
            raise NothingToConvertError(f"{error} Or load {contents.file.where} without an Fp8Config.") from None
        stored = {name: target for target in plan.convert for name in self._names(target)}
        for name, target in stored.items():
            if self.request.by_file.get((target.module, target.parameter), "") == _NOT_IN_FILE:
                raise Error(f"include= matches {name}, which {contents.file.where} lacks. Remove the pattern.")
            if device_of(name) == "disk" and offload_folder is None:
                raise Error(
                    f"The device_map puts {name} on disk, where it needs a file of its own. Pass offload_folder=."
                )
        coded = {name: each for name, each in contents.found.items() if isinstance(each, Coded) and name in stored}
        scalings = {name: (each.scaling, plan.scheme_for(stored[name])) for name, each in coded.items()}
        # A warning comes on one rank, and may have been made an error. So may one rank's copy of a file be damaged.
        collectives.together(plan.job.mesh, lambda: filling.check(scalings, contents.file.where))
        collectives.together(plan.job.mesh, contents.file.check_codes)
        preparing.apply(self.model, plan)
        filler, rest, on_disk = filling.Filler(self.model), dict(contents.file.tensors), {}
        names = [name for name in contents.sources if name in stored]
        for name in (name for name in names if device_of(name) != "disk"):
            filler.reserve((stored[name].module, stored[name].parameter), device_of(name))
        broken: list[str] = []
        for name in track(names):
            for key in contents.sources[name].all_keys:
                rest.pop(key, None)
            target, device = stored[name], device_of(name)
            place = (target.module, target.parameter)
            filler.store(place, contents.parts(name, target.weight), "cpu" if device == "disk" else device)
            if name not in coded and not has_finite_scales(unpack(dtensors.local_part(target.weight))):
                broken.append(name)
            if device == "disk":
                on_disk[name] = disk_offload.write(target.weight, name, Path(offload_folder))
                filler.weights.replace(*place, target.weight.to("meta"))
        collectives.together(plan.job.mesh, lambda: _refuse_nan(broken, contents.file.where))
        for name, source in contents.sources.items():  # made together with one that is stored
            rest |= {name: contents.read(name)} if name not in stored and source.all_keys[0] not in rest else {}
        for target in stored.values():
            vars(own_parameters(target.module)[target.parameter])["_is_hf_initialized"] = True
        return set(stored), rest, on_disk


def _refuse_nan(names: list[str], where: object) -> None:
    if names:
        raise Error(f"{names[0]} in {where} holds NaN or inf. Load finite weights, or pass the layer in skip=.")


def prepare_for_training(model: nn.Module, config: Any) -> None:
    preparing.apply(model, preparing.planned(model, request_of(config)))
