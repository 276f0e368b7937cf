"""The insides of DTensors and of device meshes."""

from typing import Any

from torch import Tensor


def local_shard(tensor: Any) -> Tensor:
    """The shard itself, where `to_local` gives a differentiable view of it."""
    shard: Tensor = tensor._local_tensor
    return shard


def with_local_shard(like: Any, shard: Tensor) -> Tensor:
    spec = like._spec
    spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=shard.dtype))
    out: Tensor = type(like)(shard, spec, requires_grad=False)
    return out


def all_reduce(tensor: Tensor, reduction: str, mesh: Any, dim: int) -> Tensor:
    """The functional collective, which the compiler can trace."""
    from torch.distributed import _functional_collectives as collectives

    out: Tensor = collectives.wait_tensor(collectives.all_reduce(tensor, reduction, (mesh, dim)))
    return out


def arrived(tensor: Any) -> Tensor:
    """The plain result of a collective that may still be under way. Kernels that read by address do not wait."""
    out: Tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    return out


def flatten(mesh: Any, name: str) -> None:
    """A collective. Afterwards the mesh that this one was sliced from has a dimension of that name."""
    mesh._flatten(name)


def root_mesh(mesh: Any) -> Any:
    """The mesh that this one was sliced from, or else itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    from torch.distributed.device_mesh import _mesh_resources

    return _mesh_resources.get_root_mesh(mesh)


def can_combine(first: Any, second: Any) -> bool:
    """Whether FSDP can shard over one mesh what is tensor parallel over the other."""
    if hasattr(first, "_flatten_rank_map"):
        return bool(first._flatten_rank_map == second._flatten_rank_map)
    return bool(root_mesh(first) == root_mesh(second))


def private_store(prefix: str) -> Any:
    """A corner of the store in which the ranks met, when the default process group was made."""
    from torch.distributed import distributed_c10d as c10d

    return c10d.PrefixStore(prefix, c10d._get_default_store())


def device_types(group: Any) -> list[str]:
    """Those that a process group has a backend for."""
    return [device.type for device in group._device_types]
