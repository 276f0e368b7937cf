"""Two of transformers' styles for tensor parallelism, done so that every matrix stays whole, and keeps its scales."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge._torch.modules import own_parameters
from fp8bridge.errors import Error
from fp8bridge.parallel import forwards

_MESH = "_fp8bridge_tp_mesh"
_ROTARY = "_fp8bridge_rotary_width"


def sum_rotary_gradient(layer: nn.Module, attention: Any, mesh: DeviceMesh) -> None:
    """In latent attention, the keys' rotary part skips the layer whose backward would add up the ranks' terms."""
    vars(layer).update({_MESH: mesh, _ROTARY: attention.qk_rope_head_dim})
    layer.register_forward_hook(_after_latent)


def _after_latent(layer: nn.Module, args: object, out: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if not out.requires_grad:
        return out
    width, whole = getattr(layer, _ROTARY), [Replicate()]
    rotary = DTensor.from_local(out[..., -width:], getattr(layer, _MESH), whole).redistribute(placements=whole)
    return torch.cat([out[..., :-width], rotary.to_local(grad_placements=[Partial()])], -1)


def check_experts(name: str, module: nn.Module, size: int) -> None:
    counts = {len(each) for each in module.parameters()}
    if len(counts) != 1 or len(inspect.signature(module.forward).parameters) != 1:
        raise Error(f"{name} is not a stack of experts that takes only its tokens. Use a mesh dimension 'ep' for it.")
    if (count := counts.pop()) % size:
        raise Error(f"{name} has {count} experts, which do not divide by tp={size}. Choose a tp that divides them.")


def deal_out_experts(module: nn.Module, mesh: DeviceMesh) -> None:
    """transformers splits each expert's width. Whole experts take the same memory, and no more traffic."""
    from torch.distributed.tensor import Shard, distribute_tensor

    for name, old in list(module.named_parameters(recurse=False)):
        spread = distribute_tensor(old.detach(), mesh, [Shard(0)])
        module.register_parameter(name, nn.Parameter(spread, old.requires_grad))
    vars(module)[_MESH] = mesh
    forwards.wrap(module, _with_own_experts)


def _with_own_experts(module: nn.Module, forward: Callable[..., Any], /, hidden_states: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = getattr(module, _MESH)
    spread: dict[str, Any] = dict(own_parameters(module))
    own_parameters(module).update({name: each.to_local() for name, each in spread.items()})
    try:
        rows = DTensor.from_local(hidden_states, mesh, [Replicate()]).redistribute(placements=[Shard(0)]).to_local()
        return DTensor.from_local(forward(rows), mesh, [Shard(0)]).full_tensor()
    finally:
        own_parameters(module).update(spread)
