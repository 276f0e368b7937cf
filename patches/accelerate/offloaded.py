"""Storing the weights that Accelerate has offloaded. A module holds only a placeholder, and its hook has the values."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8bridge.errors import Error
from fp8bridge.patches.accelerate import disk_offload
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.wrappers import is_fp8
from fp8bridge.tensor.writes import quantize_like


class Offloaded(NamedTuple):
    target: Target
    weights: Any  # a dict, or Accelerate's loader, which has a dict and an index of files
    key: str


def find(model: nn.Module, targets: Iterable[Target]) -> list[Offloaded]:
    """It refuses those that have no place to be stored in, and changes nothing."""
    found = [each for target in targets if target.weight.is_meta for each in _places(model, target)]
    for target, weights, key in found:
        if key not in getattr(weights, "state_dict", weights) and weights.save_folder is None:
            raise Error(f"{target.name} is offloaded to its float file. Load the model with offload_folder=.")
    return found


def check_groups(model: nn.Module) -> None:
    """For a disk or a stream, diffusers' group offloading has made copies of the float weights, which it puts back."""
    hooks = (
        hook for each in model.modules() for hook in getattr(vars(each).get("_diffusers_hook"), "hooks", {}).values()
    )
    groups = [hook.group for hook in hooks if hasattr(hook, "group")]
    copied = {
        id(each)
        for group in groups
        for name in ("tensor_to_key", "cpu_param_dict")
        for each in getattr(group, name, None) or ()
    }
    if copied and not any(map(is_fp8, model.parameters())):
        raise Error("Group offloading holds float copies of the weights. Call prepare before enable_group_offload.")


def _places(model: nn.Module, target: Target) -> list[Offloaded]:
    """The hook may be on a module further out."""
    found, parts = [], [*filter(None, target.paths[0].split(".")), target.parameter]
    for depth in range(len(parts)):
        hook = vars(model.get_submodule(".".join(parts[:depth]))).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False) is True and (depth == len(parts) - 1 or each.place_submodules):
                weights, key = each.weights_map, ".".join(parts[depth:])
                while hasattr(weights, "prefix"):
                    weights, key = weights.dataset, weights.prefix + key
                found.append(Offloaded(target, weights, key))
    return found


@torch.inference_mode(False)
@torch.no_grad()
def store(found: Iterable[Offloaded]) -> None:
    for target, weights, key in found:
        if is_fp8(floats := weights[key]):
            continue
        stored, in_memory = quantize_like(floats.cpu(), target.weight), getattr(weights, "state_dict", weights)
        if key in in_memory:
            in_memory[key] = stored
        else:
            weights.index[key] = disk_offload.write(stored, key, Path(weights.save_folder))
