"""Giving memory to a model that was built on the meta device, one rank's share of it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_buffers, own_parameters, replace_tables, unsaved_buffers
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors, meshes
from fp8bridge.planning.state import State


def computed_buffers(state: State) -> dict[tuple[nn.Module, str], Tensor]:
    """Buffers that no file holds, such as rotary frequencies. It leaves the model as it is."""
    found: dict[tuple[nn.Module, str], Tensor] = {}
    for path, module in state.modules.items():
        buffers = {name: own_buffers(module).get(name) for name in unsaved_buffers(module)}
        if names := [name for name, buffer in buffers.items() if buffer is not None and buffer.is_meta]:
            values = _initialized(state, path, names)
            if values is None:
                raise Error(
                    f"{path}.{names[0]} is computed when the model is built, and on the meta device it has no values. "
                    "Build the model under accelerate.init_empty_weights(), which leaves buffers on the CPU."
                )
            found |= {(module, name): value for name, value in values.items()}
    return found


def materialize(state: State, buffers: dict[tuple[nn.Module, str], Tensor]) -> None:
    """Parameters stay the same objects, and so keep their ties, and their places in FSDP and in an optimizer."""
    if not any(each.is_meta for each in (*state.model.parameters(), *state.model.buffers())):
        return
    places = (*(each.device for each in state.model.parameters()), torch.get_default_device(), torch.device("cpu"))
    device = (
        next(each for each in places if each.type != "meta") if state.mesh is None else meshes.device_of(state.mesh)
    )
    records = fsdp.records(state.model)
    for module in state.model.modules():
        for name, parameter in own_parameters(module).items():
            if parameter is not None and parameter.is_meta:
                record = records.get((module, name))
                local = torch.empty_like(
                    dtensors.local_part(parameter), device="cpu" if record and record.offload_to_cpu else device
                )
                fresh = nn.Parameter(dtensors.with_local(parameter, local.detach()), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, fresh)
        for name, buffer in own_buffers(module).items():
            if buffer is not None and buffer.is_meta:
                own_buffers(module)[name] = torch.empty_like(buffer, device=device)
                if (module, name) in buffers:
                    own_buffers(module)[name].copy_(buffers[module, name])
    state.refresh()


def _initialized(state: State, path: str, names: list[str]) -> dict[str, Tensor] | None:
    """By transformers' own initialiser, on a copy. It has worked if it gives the same from zeros as from ones."""
    module, parts = state.modules[path], path.split(".")
    # The innermost model around a module has its config, and the attributes that its initialiser reads.
    around: list[Any] = [state.modules[".".join(parts[:depth])] for depth in range(len(parts), -1, -1)]
    for initialise in (each._init_weights for each in around if hasattr(each, "_init_weights")):
        attempts = [copy.copy(module), copy.copy(module)]
        for start, attempt in enumerate(attempts):
            parameters = {
                name: None if p is None else nn.Parameter(torch.empty(p.shape, device="meta"))
                for name, p in own_parameters(module).items()
            }
            buffers = own_buffers(module) | {
                n: torch.full_like(own_buffers(module)[n], start, device="cpu") for n in names
            }
            replace_tables(attempt, parameters, buffers)
            with torch.device("cpu"):
                initialise(attempt)
        if all(own_buffers(attempts[0])[name].equal(own_buffers(attempts[1])[name]) for name in names):
            return {name: own_buffers(attempts[0])[name] for name in names}
    return None
