"""Styles of transformers and diffusers for tensor parallelism, done so that no matrix is cut into interleaved runs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge import records
from fp8bridge._torch.modules import own_parameters
from fp8bridge.errors import Error
from fp8bridge.parallel import forwards, meshes, tp_plans


def unpack_runs(layer: nn.Module, style: Any, dim: int | None) -> None:
    """A packed layer's input or output is several runs, of which a rank has a part each.

    Its weight is split into plain chunks all the same, which keeps blocks whole, at the price of an all-gather.
    """
    if (runs := getattr(style, tp_plans.RUNS, None)) is not None:
        records.update(layer, runs=runs)
        if dim:
            layer.register_forward_pre_hook(_join_runs, prepend=True)
        else:
            layer.register_forward_hook(_cut_runs)


def _runs(layer: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    runs = records.of(layer).runs
    return tuple(x.split([each * x.shape[-1] // sum(runs) for each in runs], -1))


def _join_runs(layer: Any, args: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    mesh = meshes.tensor_parallel_part(layer.weight.device_mesh)
    return torch.cat([DTensor.from_local(each, mesh, [Shard(-1)]).full_tensor() for each in _runs(layer, args[0])], -1)


def _cut_runs(layer: Any, args: object, out: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = meshes.tensor_parallel_part(layer.weight.device_mesh)
    wholes = (DTensor.from_local(each, mesh, [Replicate()], run_check=False) for each in _runs(layer, out))
    return torch.cat([each.redistribute(placements=[Shard(each.dim() - 1)]).to_local() for each in wholes], -1)


def sum_rotary_gradient(layer: nn.Module, attention: Any, mesh: DeviceMesh) -> None:
    """In latent attention, the keys' rotary part skips the layer whose backward would add up the ranks' terms."""
    records.update(layer, tp_mesh=mesh, rotary_width=attention.qk_rope_head_dim)
    layer.register_forward_hook(_after_latent)


def _after_latent(layer: nn.Module, args: object, out: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if not out.requires_grad:
        return out
    width, whole = records.of(layer).rotary_width, [Replicate()]
    rotary = DTensor.from_local(out[..., -width:], records.of(layer).tp_mesh, whole).redistribute(placements=whole)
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
    records.update(module, tp_mesh=mesh)
    forwards.wrap(module, _with_own_experts)


def _with_own_experts(module: nn.Module, forward: Callable[..., Any], /, hidden_states: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = records.of(module).tp_mesh
    spread: dict[str, Any] = dict(own_parameters(module))
    own_parameters(module).update({name: each.to_local() for name, each in spread.items()})
    try:
        rows = DTensor.from_local(hidden_states, mesh, [Replicate()]).redistribute(placements=[Shard(0)]).to_local()
        return DTensor.from_local(forward(rows), mesh, [Shard(0)]).full_tensor()
    finally:
        own_parameters(module).update(spread)
