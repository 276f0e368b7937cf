"""What each dimension of a mesh is for, and how its ranks agree."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge.errors import Error

_SHARDING = ("dp_shard", "fsdp", "cp")
_NAMES = ("dp_replicate", *_SHARDING, "tp", "pp")
_Value = TypeVar("_Value")


def check(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise Error(
            f"mesh must be a DeviceMesh or None, not {type(mesh).__name__}. "
            "Make one with init_device_mesh(device_type, (world_size,), mesh_dim_names=('dp_shard',))."
        )
    if mesh.get_coordinate() is None:
        raise Error("This rank is not part of the mesh. Pass each rank a mesh that holds it.")


def fsdp_dimensions(mesh: DeviceMesh) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the dimensions that replicate the weights and of those that shard them."""
    names = mesh.mesh_dim_names
    valid = ", ".join(map(repr, _NAMES))
    if names is None:
        if mesh.ndim > 1:
            raise Error(f"A mesh of {mesh.ndim} dimensions needs mesh_dim_names. Choose from {valid}.")
        return (), ()
    if "dp" in names:
        raise Error(
            "The mesh dimension 'dp' is ambiguous. Name it 'dp_shard' to split the weights over its ranks, "
            "or 'dp_replicate' to keep them whole on each."
        )
    if unknown := [name for name in names if name not in _NAMES]:
        raise Error(f"Unknown mesh dimension {unknown[0]!r}. Choose from {valid}.")
    if "tp" in names and mesh.size(names.index("tp")) > 1:
        raise Error("Tensor parallelism (mesh dimension 'tp') is not supported. Shard over 'dp_shard' instead.")
    sharding = tuple(name for name in names if name in _SHARDING)
    if not sharding:
        raise Error(
            f"The mesh {names} has no dimension that shards weights. Add 'dp_shard', of size 1 to only replicate them."
        )
    if "dp_replicate" in names and names.index("dp_replicate") > names.index(sharding[0]):
        raise Error(f"'dp_replicate' must come before {sharding[0]!r} in the mesh. Reorder its dimensions.")
    return tuple(name for name in names if name == "dp_replicate"), sharding


def fsdp_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """The part of a mesh that `fully_shard` takes. Flattening two dimensions is a collective."""
    replicating, sharding = fsdp_dimensions(mesh)
    if len(sharding) > 1:
        mesh[sharding]._flatten("_".join(sharding))
    return mesh[(*replicating, "_".join(sharding))] if sharding else mesh


def shard_count(mesh: DeviceMesh) -> int:
    sharding, count = fsdp_dimensions(mesh)[1], 1
    for name in sharding:
        count *= mesh[name].size()
    return count if sharding else mesh.size()


def gather_objects(mesh: DeviceMesh, value: _Value) -> dict[int, _Value]:
    """Each rank's value, by global rank. Pipeline stages hold different layers, and are left alone."""
    values = {dist.get_rank(): value}
    for dim in range(mesh.ndim):
        if mesh.size(dim) > 1 and (mesh.mesh_dim_names is None or mesh.mesh_dim_names[dim] != "pp"):
            parts: list[Any] = [None] * mesh.size(dim)
            dist.all_gather_object(parts, values, group=mesh.get_group(dim))
            values = {rank: item for part in parts for rank, item in part.items()}
    return dict(sorted(values.items()))
