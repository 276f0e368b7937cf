"""What each dimension of a mesh is for."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge._torch import dtensor
from fp8bridge.errors import Error

_SHARDING = ("dp_shard", "fsdp", "cp", "ep", "data_parallel")  # the last is Lightning's, as is "tensor_parallel"
TENSOR_PARALLEL = ("tp", "tensor_parallel")
_NAMES = ("dp_replicate", *_SHARDING, *TENSOR_PARALLEL, "pp")
_DEVICE = "_fp8bridge_device"  # on a mesh
_FLATTENED = "dp_shard_cp"  # Accelerate's and torchtitan's name for the two together


def check(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise Error(
            f"mesh must be a DeviceMesh or None, not {type(mesh).__name__}. "
            "Make one with init_device_mesh(device_type, (world_size,), mesh_dim_names=('dp_shard',))."
        )
    if mesh.get_coordinate() is None:
        raise Error("This rank is not part of the mesh. Pass each rank a mesh that holds it.")


class Roles(NamedTuple):
    mesh: DeviceMesh
    replicating: tuple[str, ...]
    sharding: tuple[str, ...]

    @property
    def tp(self) -> DeviceMesh | None:
        return next((self.mesh[name] for name in self.mesh.mesh_dim_names or () if name in TENSOR_PARALLEL), None)

    @property
    def ep_size(self) -> int:
        return self.mesh["ep"].size() if "ep" in self.sharding else 1

    @property
    def shards(self) -> bool:
        return bool(self.sharding) or self.mesh.mesh_dim_names is None

    @property
    def is_data_parallel(self) -> bool:
        return self.shards or bool(self.replicating)

    @property
    def shard_count(self) -> int:
        if self.mesh.mesh_dim_names is None:
            return self.mesh.size()
        return math.prod(self.mesh[name].size() for name in self.sharding)

    @property
    def data_parallel_ranks(self) -> set[int]:
        names = self.mesh.mesh_dim_names
        if names is None:
            return ranks(self.mesh)
        return set(ranks_along(self.mesh, [names.index(name) for name in self.replicating + self.sharding]))

    def data_parallel(self) -> DeviceMesh:
        """The part of the mesh that FSDP takes. Flattening two dimensions is a collective."""
        if len(self.sharding) > 1:
            dtensor.flatten(self.mesh[self.sharding], "_".join(self.sharding))
        names = (*self.replicating, "_".join(self.sharding)) if self.sharding else self.replicating
        return self.mesh[names] if names else self.mesh


def roles(mesh: DeviceMesh) -> Roles:
    names, valid = mesh.mesh_dim_names, ", ".join(map(repr, _NAMES))
    if names is None:
        if mesh.ndim > 1:
            raise Error(f"A mesh of {mesh.ndim} dimensions needs mesh_dim_names. Choose from {valid}.")
        return Roles(mesh, (), ())
    if "dp" in names:
        raise Error(
            "The mesh dimension 'dp' is ambiguous. Name it 'dp_shard' to split the weights over its ranks, "
            "or 'dp_replicate' to keep them whole on each."
        )
    if unknown := [name for name in names if name not in (*_NAMES, _FLATTENED)]:
        raise Error(f"Unknown mesh dimension {unknown[0]!r}. Choose from {valid}.")
    sharding = tuple(name for name in names if name in (*_SHARDING, _FLATTENED))
    if sharding and "dp_replicate" in names and names.index("dp_replicate") > names.index(sharding[0]):
        raise Error(f"'dp_replicate' must come before {sharding[0]!r} in the mesh. Reorder its dimensions.")
    return Roles(mesh, tuple(name for name in names if name == "dp_replicate"), sharding)


def tensor_parallel_part(mesh: DeviceMesh) -> DeviceMesh:
    """Of the mesh of a weight that tensor parallelism has split, and maybe FSDP after it."""
    return mesh if mesh.ndim == 1 else mesh[(mesh.mesh_dim_names or ())[-1]]


def ranks(mesh: DeviceMesh) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


class Stage(int):
    """A pipeline stage's number, and the mesh that joins it to the other stages. A pickle keeps only the number."""

    pipeline: DeviceMesh

    def __deepcopy__(self, memo: object) -> "Stage":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def stage(mesh: Any) -> Stage | None:
    """This rank's pipeline stage, in a mesh or in the one that it was sliced from."""
    for each in () if mesh is None else (mesh, dtensor.root_mesh(mesh)):
        if "pp" in (each.mesh_dim_names or ()) and each["pp"].size() > 1:
            found = Stage(each["pp"].get_local_rank())
            found.pipeline = each["pp"]
            return found
    return None


def mesh_on(group: Any, device: torch.device) -> DeviceMesh:
    """The mesh of a process group whose rank works on `device`, which need not be the current one."""
    mesh = DeviceMesh.from_group(group, device.type)
    vars(mesh)[_DEVICE] = device
    return mesh


def device_of(mesh: DeviceMesh) -> torch.device:
    return getattr(mesh, _DEVICE, None) or torch.device(mesh.device_type)


def on_own_device(mesh: DeviceMesh | None) -> contextlib.AbstractContextManager[object]:
    """NCCL sends objects through the current GPU. In a script that never chose one, all ranks would use the first."""
    device = getattr(mesh, _DEVICE, None)
    return torch.cuda.device(device) if device is not None and device.type == "cuda" else contextlib.nullcontext()


def working_dimensions(mesh: DeviceMesh) -> list[int]:
    """Pipeline stages hold different layers, and are left alone."""
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    return [dim for dim, name in enumerate(names) if mesh.size(dim) > 1 and name != "pp"]


def working_ranks(mesh: DeviceMesh) -> list[int]:
    return sorted(ranks_along(mesh, working_dimensions(mesh)))


def ranks_along(mesh: Any, dims: list[int]) -> list[int]:
    """Those that differ from this rank only in these dimensions."""
    index = tuple(slice(None) if dim in dims else here for dim, here in enumerate(mesh.get_coordinate()))
    found: list[int] = mesh.mesh[index].flatten().tolist()
    return found


def group_of(mesh: DeviceMesh) -> Any:
    """One process group for all of a mesh's working dimensions. Only its own ranks take part in making it."""
    ranks = working_ranks(mesh)
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    dims = working_dimensions(mesh)
    return mesh.get_group(dims[0]) if len(dims) == 1 else dist.new_group(ranks, use_local_synchronization=True)
