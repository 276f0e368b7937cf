"""The way into a layer for inference: its weight is replaced, wherever that is held."""

import collections
from typing import Any

from torch import Tensor, nn

from fp8bridge.layers import stored_shards
from fp8bridge.parallel import fsdp_state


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
        for holder, name in self.holders.pop(id(module._parameters["weight"]), [(module, "weight")]):
            if record is None:
                setattr(holder, name, parameter)
            elif fsdp_state.tp_spec(record) is not None:
                stored_shards.reroute(holder)
        if record is not None:
            fsdp_state.replace(record, parameter)
        return parameter
