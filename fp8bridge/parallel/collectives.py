"""The collectives that fp8bridge makes itself."""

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


class Peers(NamedTuple):
    """The ranks along one dimension of a mesh."""

    mesh: Any
    dim: int

    def maximum(self, amax: Tensor) -> Tensor:
        # No backend promises that a maximum keeps NaN.
        sent = amax.nan_to_num(math.inf, math.inf).to(self.mesh.device_type)
        return all_reduce(sent, "max", self.mesh, self.dim).to(amax.device)

    def maxima(self, grids: list[Tensor]) -> list[Tensor]:
        """Many, in one all-reduce."""
        parts = self.maximum(torch.cat([grid.flatten() for grid in grids])).split([grid.numel() for grid in grids])
        return [part.view(grid.shape) for part, grid in zip(parts, grids, strict=True)]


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
