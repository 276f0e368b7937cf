"""A layer's stored weight, wherever it is held: replacing it, and letting another library edit it as whole fp32."""

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from fp8bridge import ties
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.layers import stored_shards
from fp8bridge.parallel import dtensors
from fp8bridge.tensor import stacks, writes
from fp8bridge.tensor.wrappers import as_floats, is_fp8, unpack
from fp8bridge.ties import Place


def is_inference(tensor: Tensor) -> bool:
    """Whether any part of it was made under `inference_mode`."""
    local = dtensors.local_part(tensor)
    return any(each.is_inference() for each in (tensor, local, *(unpack(local)[:2] if is_fp8(local) else ())))


class Replacer:
    """Holds no reference to a weight, so that each float one is freed before the next is quantized."""

    def __init__(self, model: nn.Module) -> None:
        self.records, self.holders = fsdp.records(model), ties.holders(model)

    def replace(self, module: nn.Module, name: str, stored: Tensor) -> nn.Parameter:
        """In every module that is tied to this one, and in FSDP's record."""
        parameter, record = nn.Parameter(stored, requires_grad=False), self.records.get((module, name))
        for _, holder, attribute in self.holders.pop(id(own_parameters(module)[name]), [("", module, name)]):
            if record is None:
                setattr(holder, attribute, parameter)
            elif fsdp.tp_spec(record) is not None:
                stored_shards.reroute(holder)
        if record is not None:
            fsdp.replace(record, parameter)
        return parameter


@contextlib.contextmanager
def in_fp32(places: Collection[Place], notes_changes: bool = True) -> Iterator[dict[Place, Tensor]]:
    """Afterwards the dict has the values that have changed, and the parameters are as they were. It is a collective."""
    originals = {(module, name): own_parameters(module)[name] for module, name in places}
    changed: dict[Place, Tensor] = {}
    try:
        for (module, name), each in originals.items():
            floats = whole_floats(each)
            is_new = each.dtype != torch.float32 or is_fp8(dtensors.local_part(each))
            own_parameters(module)[name] = nn.Parameter(floats if is_new else floats.clone(), each.requires_grad)
        yield changed
        for (module, name), each in originals.items() if notes_changes else ():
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
    with torch.inference_mode(is_inference(weight)), torch.no_grad():
        local = dtensors.local_part(weight).detach()
        shares_scales = is_fp8(local) and dtensors.is_sharded(weight) and not stacks.is_stack(local)
        if shares_scales and not is_fp8(whole):
            whole = writes.updated(dtensors.whole(weight), whole, local)
        local.copy_(dtensors.local_part(dtensors.shard_like(whole, weight)).to(local.device))
