"""A PEFT adapter that `convert` adds to each weight of its base, as that is converted."""

import copy
import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fp8bridge._torch.modules import own_parameters
from fp8bridge.adapters import peft_layers
from fp8bridge.errors import Error, listed
from fp8bridge.formats.write import lora
from fp8bridge.io import files
from fp8bridge.planning.state import State


class Tuning:
    """Has PEFT load the adapter into a copy of the base whose weights are placeholders."""

    def __init__(self, adapter: str, base: nn.Module) -> None:
        model = copy.deepcopy(base)
        for own in map(own_parameters, model.modules()):
            own.update({name: _placeholder(each) for name, each in own.items() if each is not None})
        names = set(State(model).tensors)
        settings = peft_layers.load_lora(model, adapter)
        self.state = state = State(model)
        loaded = [each for each in state.tensors.values() if _has_values(each)]
        self.digest = settings, [zlib.crc32(files.as_bytes(each)) for each in loaded]
        lora.unwrap(state)
        if others := state.tensors.keys() - names:
            raise Error(
                f"The adapter {adapter} has {listed(others)}, which convert cannot add. "
                "Load the model with it, call merge_and_unload(), and export that."
            )
        self.names = state.adapters.keys() | {name for name, each in state.tensors.items() if _has_values(each)}

    def applied(self, name: str, expert: int | None, read: Callable[[str], Tensor]) -> Tensor:
        """Returns a tuned tensor, or one expert of it, in fp32. `read` gives the base's values of a tensor."""
        state = self.state

        def base(name: str) -> Tensor:
            return state.tensors[name] if _has_values(state.tensors[name]) else read(name)

        if name not in state.adapters:
            return base(name).float()
        if expert is not None:
            return base(name).float() + sum(peft_layers.expert_delta(each, expert) for each in state.adapters[name])
        own = own_parameters(state.owner(name))
        placeholders = dict(own)
        for each in lora.merged_together(state, name):
            own[each.rpartition(".")[2]] = nn.Parameter(base(each), requires_grad=False)
        try:
            return lora.merged(state, name)
        finally:
            own.update(placeholders)


def _placeholder(like: Tensor) -> nn.Parameter:
    """Returns NaNs that take no memory. PEFT gives the adapter their device and dtype, so they are fp32 on the CPU."""
    return nn.Parameter(torch.tensor(torch.nan, dtype=torch.float32).expand(like.shape), requires_grad=False)


def _has_values(tensor: Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return False
    return any(tensor.stride()) if tensor.dim() else not tensor.isnan()
