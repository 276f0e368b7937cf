"""Which rank's file holds which part of a tensor: by a rule, so that nobody has to list or read every rank's shards."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fp8bridge.kernels.formats import block_count
from fp8bridge.parallel import dtensors

Box = list[range]


class Layout(NamedTuple):
    cuts: Sequence[Sequence[int]]  # each a dimension and a number of chunks, which cuts what the last has left
    ranks: Sequence[int]  # the writer of each shard, with the last cut counting fastest

    def shards(self, shape: Sequence[int], wanted: Box) -> Iterator[tuple[int, Box]]:
        """Those that overlap a box, with their writers."""
        found = [(0, [range(size) for size in shape])] if all(wanted) else []
        for dim, count in self.cuts:
            found = [
                (number * count + index, [*box[:dim], span, *box[dim + 1 :]])
                for number, box in found
                for index, span in _chunks(box[dim], count, wanted[dim])
            ]
        return ((self.ranks[number], box) for number, box in found)


def _chunks(span: range, count: int, wanted: range) -> Iterator[tuple[int, range]]:
    step = block_count(len(span), count)
    start, stop = max(wanted.start, span.start) - span.start, min(wanted.stop, span.stop) - span.start
    return ((index, span[index * step : (index + 1) * step]) for index in range(start // step, block_count(stop, step)))


def cuts_of(tensor: Any) -> tuple[tuple[int, int], ...]:
    return tuple((dim, tensor.device_mesh.size(mesh_dim)) for mesh_dim, dim in dtensors.cuts(tensor))


class Layouts:
    """Of all replicas of a shard, the one in line with the leader writes it. Each rank can tell that by itself."""

    def __init__(self, leader: int) -> None:
        self.leader = leader
        self.known: dict[Any, Layout] = {}

    def of(self, tensor: Any) -> Layout:
        """On a mesh that the leader is no part of, it has no ranks."""
        cuts = dtensors.cuts(tensor)
        key = (id(tensor.device_mesh), *cuts) if cuts else ()
        if key not in self.known:
            ranks = self._writers(tensor.device_mesh.mesh, [dim for dim, _ in cuts]) if cuts else (self.leader,)
            self.known[key] = Layout(cuts_of(tensor), ranks)
        return self.known[key]

    def _writers(self, grid: Any, cutting: list[int]) -> tuple[int, ...]:
        for place in (grid == self.leader).nonzero().tolist():
            others = [dim for dim in range(grid.dim()) if dim not in cutting]
            return tuple(grid.permute(*others, *cutting)[tuple(place[dim] for dim in others)].flatten().tolist())
        return ()
