"""The parameters that tensor parallelism leaves whole.

Optimizers and `clip_grad_norm_` refuse a mix of tensors and DTensors, so these become DTensors too. A forward still
sees plain tensors.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge import records
from fp8bridge._torch.modules import backward_hooks, forward_pre_hooks, own_buffers, own_parameters
from fp8bridge.parallel import dtensors, forwards


def replicate(model: nn.Module, mesh: DeviceMesh, on_shards: Collection[nn.Module], ignored: set[nn.Parameter]) -> None:
    from torch.distributed.tensor import Replicate, distribute_tensor

    done: dict[int, nn.Parameter] = {}
    changed = set()
    for module in model.modules():
        partial = _drop_transformers_hook(module) or module in on_shards
        for name, old in list(own_parameters(module).items()):
            if old is None or dtensors.is_sharded(old):
                continue
            if id(old) not in done:
                done[id(old)] = nn.Parameter(distribute_tensor(old.detach(), mesh, [Replicate()]), old.requires_grad)
            own_parameters(module)[name] = done[id(old)]
            records.update(module, replicas={**records.of(module).replicas, name: partial})
            changed.add(module)
            if old in ignored:
                ignored.remove(old)
                ignored.add(done[id(old)])
        for name, buffer in own_buffers(module).items():
            if buffer is not None and not buffer.is_meta:
                own_buffers(module)[name] = buffer.to(mesh.device_type)
    for module in model.modules():
        # A parent may read a child's parameters without calling it, and the root anything outside its blocks.
        near = _outside_blocks(module) if module is model else [module, *module.children()]
        owners = [each for each in near if each in changed]
        if owners and type(module).forward is not nn.Module.forward:
            if not (earlier := records.of(module).replica_owners):
                forwards.wrap(module, _with_plain_parameters)
            records.update(module, replica_owners=[*earlier, *owners])


def _outside_blocks(module: nn.Module) -> list[nn.Module]:
    children = () if isinstance(module, nn.ModuleList) else module.children()
    return [module, *(each for child in children for each in _outside_blocks(child))]


def _with_plain_parameters(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    lent = []
    for owner in records.of(module).replica_owners:
        for name, partial in records.of(owner).replicas.items():
            replica: Any = own_parameters(owner)[name]
            if dtensors.is_sharded(replica) and replica.device_mesh.ndim == 1:  # else FSDP has not gathered it yet
                own_parameters(owner)[name] = plain = _plain(replica, partial)
                lent.append((owner, name, replica, plain))
    try:
        return forward(*args, **kwargs)
    finally:
        for owner, name, replica, plain in lent:
            if own_parameters(owner)[name] is plain:
                own_parameters(owner)[name] = replica


def _plain(replica: Any, partial: bool) -> Any:
    from torch.distributed.tensor import Partial

    if partial:  # redistribute's backward adds up the terms
        return replica.redistribute(placements=replica.placements).to_local(grad_placements=[Partial()])
    return replica.to_local()


def _drop_transformers_hook(module: nn.Module) -> bool:
    """transformers sums such gradients with a hook that cannot take a DTensor."""
    for hooks in (forward_pre_hooks(module), backward_hooks(module)):
        for key, hook in list(hooks.items()):
            if getattr(hook, "__qualname__", "").startswith("ReplicatedWithGradAllReduce."):
                del hooks[key]
                return True
    return False
