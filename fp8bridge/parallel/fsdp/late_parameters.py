"""Parameters that are added to a model after FSDP has sharded it, as an adapter's are, or that have another dtype.

FSDP does not hold them. They stay whole on each rank, start from the first rank's values, and have their gradients
averaged at the end of each backward, as under DDP.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fp8bridge import records
from fp8bridge._torch import autograd, fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.parallel import dtensors, ep, meshes

_IS_AVERAGED = "_fp8bridge_is_averaged"  # on a parameter, and on its gradient


def places(model: nn.Module) -> set[tuple[nn.Module, str]]:
    return {(module, name) for module in model.modules() for name, p in own_parameters(module).items() if p is not None}


def of(module: nn.Module) -> list[nn.Parameter]:
    """Its own, unless a later `fully_shard` has taken them over."""
    late = records.of(module).late_parameters
    names = [name for name, is_mixed in late.items() if is_mixed or not fsdp.is_managed(module)]
    return [each for name in names if (each := own_parameters(module).get(name)) is not None]


def is_averaged(tensor: torch.Tensor) -> bool:
    """Returns whether a parameter or a gradient is one of these, and so the same on all ranks."""
    return _IS_AVERAGED in vars(tensor)


def are_in(model: nn.Module) -> bool:
    return any(map(of, model.modules()))


@torch.no_grad()
def adopt(model: nn.Module, earlier: set[tuple[nn.Module, str]]) -> None:
    """Those that are not among the `earlier` places. It is a collective."""
    mesh = max((record.mesh_info.mesh for record in ep.dense_records(model)), key=lambda each: each.size())
    for module in model.modules():
        table = own_parameters(module)
        names = [name for name, each in table.items() if each is not None and (module, name) not in earlier]
        if names and fsdp.is_managed(module) and not any((module, name) in earlier for name in table):
            fsdp.disown(module)  # a deep copy of a sharded layer, as for PEFT's modules_to_save
            for name in names:
                table[name] = nn.Parameter(dtensors.whole(table[name]), table[name].requires_grad)
    keep_whole(model, places(model) - earlier, mesh)


@torch.no_grad()
def keep_whole(model: nn.Module, chosen: set[tuple[nn.Module, str]], mesh: Any) -> None:
    for module in model.modules():
        for name in (name for name in own_parameters(module) if (module, name) in chosen):
            late = {**records.of(module).late_parameters, name: fsdp.is_managed(module)}
            records.update(module, late_parameters=late)
            if not (parameter := own_parameters(module)[name]).is_meta:
                _take_first_ranks(parameter, mesh)
    if records.of(model).averager is None:
        records.update(model, averager=(averager := _Averager(model, mesh)))
        next(filter(fsdp.is_wrapped, model.modules())).register_forward_pre_hook(torch.compiler.disable(averager.watch))


def _take_first_ranks(parameter: nn.Parameter, mesh: Any) -> None:
    if not dtensors.is_sharded(parameter):
        parameter.data = parameter.data.to(meshes.device_of(mesh))
    local = dtensors.local_part(parameter).detach()
    sent = local.contiguous()
    for group in map(mesh.get_group, range(mesh.ndim)):
        dist.broadcast(sent, dist.get_global_rank(group, 0), group)
    local.copy_(sent)


class _Averager:
    def __init__(self, model: nn.Module, mesh: Any) -> None:
        self.model, self.mesh = model, mesh
        self.backward: int | None = None

    def _trained(self) -> list[nn.Parameter]:
        late = (each for module in self.model.modules() for each in of(module))
        return list({id(each): each for each in late if each.requires_grad}.values())

    def watch(self, module: nn.Module, args: object) -> None:
        """Before each forward, because loading may replace a parameter, and the user may unfreeze one."""
        for parameter in self._trained() if torch.is_grad_enabled() else ():
            if parameter.is_leaf and _IS_AVERAGED not in vars(parameter):
                vars(parameter)[_IS_AVERAGED] = True
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if self.backward != autograd.current_backward():
            self.backward = autograd.current_backward()
            autograd.after_backward(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        """What earlier backwards have accumulated is the same on all ranks, so averaging it again changes nothing."""
        parameters = self._trained()
        # A rank may have sent no token to an expert. A gradient stays None only if it is None on all ranks.
        used = [each.grad is not None for each in parameters]
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
        parts = [dtensors.local_part(each) for each in gradients]
        flags = torch.tensor(used, dtype=torch.float32, device=meshes.device_of(self.mesh))
        flat = torch.cat([flags, *(each.flatten().float() for each in parts)])
        for dim in range(self.mesh.ndim):
            dist.all_reduce(flat, group=self.mesh.get_group(dim))
        flags, *means = (flat / self.mesh.size()).split([len(used), *(each.numel() for each in parts)])
        for parameter, gradient, mean, is_used in zip(parameters, gradients, means, flags.tolist(), strict=True):
            dtensors.local_part(gradient).copy_(mean.view(dtensors.local_part(gradient).shape))
            vars(gradient)[_IS_AVERAGED] = True
            parameter.grad = gradient if is_used else None
