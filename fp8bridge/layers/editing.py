"""Letting another library edit a layer's weights as whole fp32 tensors, however they are stored or sharded."""

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from fp8bridge._torch.modules import own_parameters
from fp8bridge.layers import storing
from fp8bridge.parallel import dtensors
from fp8bridge.tensor import stacks, writes
from fp8bridge.tensor.wrappers import as_floats, is_fp8
from fp8bridge.ties import Place


@contextlib.contextmanager
def in_fp32(places: Collection[Place]) -> Iterator[dict[Place, Tensor]]:
    """Afterwards the dict has the values that have changed, and the parameters are as they were. It is a collective."""
    originals = {(module, name): own_parameters(module)[name] for module, name in places}
    changed: dict[Place, Tensor] = {}
    try:
        for (module, name), each in originals.items():
            own_parameters(module)[name] = nn.Parameter(whole_floats(each).clone(), each.requires_grad)
        yield changed
        for (module, name), each in originals.items():
            if not (edited := getattr(module, name).detach()).equal(whole_floats(each)):
                changed[module, name] = edited
    finally:
        for (module, name), each in originals.items():
            own_parameters(module)[name] = each


@torch.no_grad()
def whole_floats(weight: Tensor) -> Tensor:
    floats: Tensor = as_floats(dtensors.whole(weight).float())
    return floats


def write(weight: Tensor, whole: Tensor) -> None:
    """A sharded weight gets the codes that one process would give it, by a collective."""
    with torch.inference_mode(storing.is_inference(weight)), torch.no_grad():
        local = dtensors.local_part(weight).detach()
        shares_scales = is_fp8(local) and dtensors.is_sharded(weight) and not stacks.is_stack(local)
        if shares_scales and not is_fp8(whole):
            whole = writes.updated(dtensors.whole(weight), whole, local)
        local.copy_(dtensors.local_part(dtensors.shard_like(whole, weight)).to(local.device))
