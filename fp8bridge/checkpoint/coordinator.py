"""How the ranks of a save or a load agree: each reports to the coordinator, and hears only its verdict."""

import datetime
import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fp8bridge._torch.dtensor import private_store
from fp8bridge.errors import Error
from fp8bridge.formats.state import State
from fp8bridge.parallel import collectives

_SLOWEST_WRITE = datetime.timedelta(hours=1)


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


def _attempt(step: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return step(), None
    except Exception as error:
        return None, error


def _text(error: Exception | None) -> str | None:
    return None if error is None else str(error) if isinstance(error, Error) else repr(error)


class MeshChannel(Channel):
    """Over the groups that the model has already: its mesh's, and its pipeline's."""

    def __init__(self, state: State) -> None:
        mesh, pipeline = state.mesh, getattr(state.stage, "pipeline", None)
        self.mesh = mesh
        self.rank = 0 if mesh is None and pipeline is None else dist.get_rank()
        dims = [] if mesh is None else collectives.working_dimensions(mesh)
        self.stage_ranks = sorted(_ranks_along(mesh, dims)) if dims else [self.rank]
        lines: list[tuple[Any, int]] = [(mesh, dim) for dim in dims]
        lines += [] if pipeline is None else [(pipeline, 0)]
        self.groups = [(each.get_group(dim), _ranks_along(each, [dim])[0]) for each, dim in lines]
        if lines and math.prod(each.size(dim) for each, dim in lines) == dist.get_world_size():
            self.groups = [(dist.group.WORLD, 0)]

    def gather(self, value: Any) -> dict[int, Any] | None:
        values = {self.rank: value}
        for group, first in self.groups:
            parts: Any = [None] * dist.get_world_size(group) if self.rank == first else None
            with collectives.on_own_device(self.mesh):
                dist.gather_object(values, parts, first, group)
            values = {rank: each for part in parts or () for rank, each in part.items()}
        return values if self.rank in values else None

    def broadcast(self, value: Any) -> Any:
        holder = [value]
        for group, first in self.groups:
            with collectives.on_own_device(self.mesh):
                dist.broadcast_object_list(holder, first, group)
        return holder[0]


def _ranks_along(mesh: Any, dims: list[int]) -> list[int]:
    index = tuple(slice(None) if dim in dims else here for dim, here in enumerate(mesh.get_coordinate()))
    ranks: list[int] = mesh.mesh[index].flatten().tolist()
    return ranks


class PrivateChannel(Channel):
    """A gloo group for a background thread. torch does not know of it, so `destroy_process_group` leaves it working."""

    def __init__(self, rank: int, ranks: list[int], token: str) -> None:
        """The coordinator comes first in `ranks`."""
        self.rank, self.ranks = rank, ranks
        self.group: Any = None
        if len(ranks) > 1:
            store = private_store(f"fp8bridge/{token}")
            self.group = dist.ProcessGroupGloo(store, ranks.index(rank), len(ranks), _SLOWEST_WRITE)

    def gather(self, value: Any) -> dict[int, Any] | None:
        if self.rank != self.ranks[0]:
            self._send(value, 0)
            return None
        return {rank: self._receive(peer) if peer else value for peer, rank in enumerate(self.ranks)}

    def broadcast(self, value: Any) -> Any:
        if self.rank != self.ranks[0]:
            return self._receive(0)
        for peer in range(1, len(self.ranks)):
            self._send(value, peer)
        return value

    def _send(self, value: Any, peer: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for part in (torch.tensor([len(data)], device="cpu"), data):
            self.group.send([part], peer, 0).wait()

    def _receive(self, peer: int) -> Any:
        self.group.recv([size := torch.tensor([0], device="cpu")], peer, 0).wait()
        self.group.recv([data := torch.empty(int(size), dtype=torch.uint8, device="cpu")], peer, 0).wait()
        return pickle.loads(data.numpy().tobytes())
