"""`prepare` on the weights that Accelerate has offloaded: they are stored in FP8 where they rest."""

from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch import nn

from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import is_finite
from fp8bridge.layers import offloading
from fp8bridge.layers.offloading import AccelerateStore
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.wrappers import is_fp8
from fp8bridge.tensor.writes import quantize_like


def check(model: nn.Module, targets: Collection[Target]) -> None:
    if targets and any(map(offloading.copied_by, offloading.groups(model))):
        raise Error("Group offloading holds float copies of the weights. Call prepare before enable_group_offload.")
    for target, store in _stores(model, targets):
        if store.is_on_disk and store.folder is None:
            raise Error(f"{target.name} is offloaded to its float file. Load the model with offload_folder=.")
        if not is_fp8(floats := store.read()) and not is_finite(floats):
            raise Error(f"The weight of {target.name} holds NaN or inf. Load finite weights, or pass it in skip=.")


@torch.inference_mode(False)
@torch.no_grad()
def store(model: nn.Module, targets: Iterable[Target]) -> None:
    for target, place in _stores(model, targets):
        if is_fp8(floats := place.read()):
            continue
        stored = quantize_like(floats.cpu(), target.weight)
        if place.is_on_disk:
            place.index[place.key] = offloading.write_fp8(stored, place.key, Path(place.folder or ""))
            place.tensors.pop(place.key, None)
        else:
            place.write(stored)


def _stores(model: nn.Module, targets: Iterable[Target]) -> list[tuple[Target, AccelerateStore]]:
    targets = [each for each in targets if each.weight.is_meta]
    found = offloading.stores(model) if targets else {}
    pairs = ((target, found.get(target.place)) for target in targets)
    return [(target, store) for target, store in pairs if isinstance(store, AccelerateStore)]
