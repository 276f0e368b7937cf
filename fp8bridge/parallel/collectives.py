"""The collectives that fp8bridge makes itself."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge._torch.dtensor import all_reduce
from fp8bridge.errors import Error

_Value = TypeVar("_Value")
_DEVICE = "_fp8bridge_device"


class Peers(NamedTuple):
    """The ranks along one dimension of a mesh."""

    mesh: Any
    dim: int

    def maximum(self, amax: Tensor) -> Tensor:
        # No backend promises that a maximum keeps NaN.
        sent = amax.nan_to_num(math.inf, math.inf).to(self.mesh.device_type)
        return all_reduce(sent, "max", self.mesh, self.dim).to(amax.device)

    def maximum_of_bits(self, bits: Tensor) -> None:
        """In place, for amaxes on the mesh's device that are read as int32."""
        dist.all_reduce(bits, dist.ReduceOp.MAX, self.mesh.get_group(self.dim))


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


def gather_objects(mesh: DeviceMesh | None, value: _Value) -> dict[int, _Value]:
    """Each rank's value, by global rank. Without a mesh, this process counts as rank 0."""
    if mesh is None:
        return {0: value}
    values = {dist.get_rank(): value}
    for dim in working_dimensions(mesh):
        parts: list[Any] = [None] * mesh.size(dim)
        with on_own_device(mesh):
            dist.all_gather_object(parts, values, group=mesh.get_group(dim))
        values = {rank: item for part in parts for rank, item in part.items()}
    return dict(sorted(values.items()))


def together(mesh: DeviceMesh | None, step: Callable[[], _Value]) -> _Value:
    """Runs a step that makes no collective. If it raises on one rank, this raises on all."""
    try:
        result = step()
    except Exception as error:
        gather_objects(mesh, str(error) if isinstance(error, Error) else repr(error))
        raise
    for rank, failure in gather_objects(mesh, None).items():
        if failure is not None:
            raise Error(f"On rank {rank}: {failure}")
    return result


def group_of(mesh: DeviceMesh) -> Any:
    """One process group for all of a mesh's working dimensions. Only its own ranks take part in making it."""
    ranks = sorted(gather_objects(mesh, None))
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    dims = working_dimensions(mesh)
    return mesh.get_group(dims[0]) if len(dims) == 1 else dist.new_group(ranks, use_local_synchronization=True)
