"""How ranks agree: each reports to the first, the coordinator, and hears only its verdict."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fp8bridge.errors import Error
from fp8bridge.parallel import meshes

_Value = TypeVar("_Value")


def together(mesh: DeviceMesh | None, step: Callable[[], _Value]) -> _Value:
    """Runs a step that makes no collective. If it raises on one rank, this raises on all."""
    results: list[_Value] = []
    MeshChannel(mesh).agree(lambda: results.append(step()))
    return results[0]


def gather_objects(mesh: DeviceMesh | None, value: _Value) -> dict[int, _Value]:
    """Each rank's value, by global rank. Without a mesh, this process counts as rank 0."""
    values: dict[int, _Value] = MeshChannel(mesh).agree(lambda: value, dict)
    return values


class Channel(ABC):
    rank: int

    @abstractmethod
    def gather(self, value: Any) -> dict[int, Any] | None:
        """Each rank's value on the coordinator, and None on the others."""

    @abstractmethod
    def broadcast(self, value: Any) -> Any: ...

    def agree(self, step: Callable[[], Any], decide: Callable[[dict[int, Any]], Any] = lambda _: None) -> Any:
        """Every rank runs `step`, and gets what the coordinator makes of all results. Any error is raised on all."""
        result, error = _attempt(step)
        reports, failure, verdict = self.gather((result, _text(error))), None, None
        if reports is not None:
            failure = next((f"On rank {rank}: {text}" for rank, (_, text) in sorted(reports.items()) if text), None)
            if failure is None:
                verdict, error = _attempt(lambda: decide({rank: reports[rank][0] for rank in sorted(reports)}))
                failure = _text(error)
        verdict, failure = self.broadcast((verdict, failure))
        if error or failure:
            raise error or Error(failure)
        return verdict


class MeshChannel(Channel):
    """Over the groups that the model has already: its mesh's, and its pipeline's."""

    def __init__(self, mesh: DeviceMesh | None, stage: int | None = None) -> None:
        """With a `stage` that knows its pipeline, the other stages take part too."""
        self.mesh, pipeline = mesh, getattr(stage, "pipeline", None)
        self.rank = 0 if mesh is None and pipeline is None else dist.get_rank()
        self.stage_ranks = [self.rank] if mesh is None else meshes.working_ranks(mesh)
        lines: list[tuple[Any, int]] = [] if mesh is None else [(mesh, dim) for dim in meshes.working_dimensions(mesh)]
        if pipeline is not None:
            lines.append((pipeline, 0))
        self.groups = [(each.get_group(dim), meshes.ranks_along(each, [dim])[0]) for each, dim in lines]
        if len(lines) > 1 and math.prod(each.size(dim) for each, dim in lines) == dist.get_world_size():
            self.groups = [(dist.group.WORLD, 0)]

    def gather(self, value: Any) -> dict[int, Any] | None:
        values = {self.rank: value}
        for group, first in self.groups:
            parts: Any = [None] * dist.get_world_size(group) if self.rank == first else None
            with meshes.on_own_device(self.mesh):
                dist.gather_object(values, parts, first, group)
            values = {rank: each for part in parts or () for rank, each in part.items()}
        return values if self.rank in values else None

    def broadcast(self, value: Any) -> Any:
        holder = [value]
        for group, first in self.groups:
            with meshes.on_own_device(self.mesh):
                dist.broadcast_object_list(holder, first, group)
        return holder[0]


def _attempt(step: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return step(), None
    except Exception as error:
        return None, error


def _text(error: Exception | None) -> str | None:
    return None if error is None else str(error) if isinstance(error, Error) else repr(error)
