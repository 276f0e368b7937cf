"""The way into a layer for inference: its weight is replaced, wherever that is held."""

import collections
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8bridge.layers import stored_shards
from fp8bridge.layers.classes import is_conv1d
from fp8bridge.parallel import dtensors, fsdp_state

Quantize = Callable[[Tensor], Tensor]


class Weights:
    """Holds no reference to a weight, so that each float one is freed before the next is quantized."""

    def __init__(self, model: nn.Module) -> None:
        self.records, self.holders = fsdp_state.records(model), collections.defaultdict(list)
        for module in model.modules():
            for name, parameter in module._parameters.items():
                self.holders[id(parameter)].append((module, name))

    def replace(self, module: Any, stored: Tensor) -> nn.Parameter:
        """In every module that is tied to this one, and in FSDP's record."""
        parameter, record = nn.Parameter(stored, requires_grad=False), self.records.get((module, "weight"))
        for holder, name in self.holders.pop(id(module.weight), [(module, "weight")]):
            if record is None:
                setattr(holder, name, parameter)
            elif fsdp_state.tp_spec(record) is not None:
                stored_shards.reroute(holder)
        if record is not None:
            fsdp_state.replace(record, parameter)
        return parameter


def quantized(module: nn.Module, weight: Tensor, quantize: Quantize) -> Tensor:
    """A sharded weight gets the codes and scales that it would get whole. That is a collective."""
    turned = is_conv1d(type(module))
    return dtensors.through_whole(weight, lambda whole: quantize(whole.t()).t() if turned else quantize(whole))
