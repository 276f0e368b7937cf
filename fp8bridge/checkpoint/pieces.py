"""Which rank's file holds which piece of a tensor, and finding one rank's part among those pieces.

That goes by a rule, so that nobody has to list or read every rank's shards.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge.checkpoint import files, manifest
from fp8bridge.errors import Error
from fp8bridge.kernels.scaling import block_count
from fp8bridge.migrations.checkpoints import upgraded
from fp8bridge.parallel import dtensors

Box = list[range]
SCALE = ":scale"  # ends the key of a piece's scales
TABLE = ":table"  # and that of the values which an optimizer's codes stand for


class ShardLayout(NamedTuple):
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


class ShardLayouts:
    """Of all replicas of a shard, the one in line with the leader writes it. Each rank can tell that by itself."""

    def __init__(self, leader: int) -> None:
        self.leader = leader
        self.known: dict[Any, ShardLayout] = {}

    def of(self, tensor: Any) -> ShardLayout:
        """On a mesh that the leader is no part of, it has no ranks."""
        cuts = dtensors.cuts(tensor)
        key = (id(tensor.device_mesh), *cuts) if cuts else ()
        if key not in self.known:
            ranks = self._writers(tensor.device_mesh.mesh, [dim for dim, _ in cuts]) if cuts else (self.leader,)
            self.known[key] = ShardLayout(cuts_of(tensor), ranks)
        return self.known[key]

    def _writers(self, grid: Any, cutting: list[int]) -> tuple[int, ...]:
        for place in (grid == self.leader).nonzero().tolist():
            others = [dim for dim in range(grid.dim()) if dim not in cutting]
            return tuple(grid.permute(*others, *cutting)[tuple(place[dim] for dim in others)].flatten().tolist())
        return ()


class Piece(NamedTuple):
    """One that overlaps a wanted box."""

    file: files.File
    name: str
    box: Box
    block: list[int] | None  # of a stored weight
    source: tuple[slice, ...]  # the overlap, within the piece
    destination: tuple[slice, ...]  # and within the wanted box

    def values(self) -> Tensor:
        return files.read(self.file, self.name, list(map(len, self.box)), self.source)

    def scales(self) -> Tensor:
        return files.read(self.file, self.name + SCALE)


class Checkpoint:
    """Opens each file when it is first needed, and only once."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder, self.content = path, path.parent, upgraded(manifest.read(path))
        self.entries: dict[str, dict[str, Any]] = dict(self.content["tensors"])
        self.layouts = [ShardLayout(**each) for each in self.content.get("layouts", ())]
        self.listed, self.optimizers = self.content["files"], self.content["optimizers"]
        self.open_files: dict[str, files.File] = {}
        self.moments: dict[files.File, set[str]] = {}

    def is_outdated(self) -> bool:
        try:
            return upgraded(manifest.read(manifest.path_in(self.folder))) != self.content
        except Error:
            return False

    def check_sizes(self) -> None:
        for name, about in self.listed.items():
            files.check_size(self.folder / Path(name).name, about["size"])

    def file(self, name: str) -> files.File:
        if name not in self.open_files:
            about = self.listed[name]
            file = self.open_files[name] = files.File(self.folder / Path(name).name, about["size"], about["checksum"])
            self.moments[file] = set(file.notes.get("moments", ()))
        return self.open_files[name]

    def extra_of(self, index: int, count: int) -> tuple[Any, int]:
        """For one of `count` ranks. Also the number of ranks, if their extras differed and it is another."""
        extras, ranks = self.content["extra"], self.content["ranks"]
        if len(extras) > 1:
            return (extras[index], 0) if len(extras) == count else (extras[0], len(extras))
        if not any("has_extra" in each for each in self.listed.values()):
            return extras[0], 0
        if len(ranks) != count:
            return extras[0], len(ranks)
        name = manifest.file_name(ranks[index], self.content["token"])
        if "has_extra" not in self.listed.get(name, ()):
            return extras[0], 0
        own = self.file(name).notes["extra"]
        self.layouts.append(ShardLayout((), [ranks[index]]))
        self.entries |= {key: entry | {"layout": len(self.layouts) - 1} for key, entry in own["tensors"].items()}
        return own["value"], 0

    def dtype(self, name: str) -> torch.dtype:
        dtype = getattr(torch, self.entries[name]["dtype"])
        if not isinstance(dtype, torch.dtype):
            raise TypeError(dtype)
        return dtype

    def pieces(self, name: str, wanted: Box) -> list[Piece]:
        entry, found = self.entries[name], []
        for file_name, box, block in self._candidates(entry, wanted):
            spans = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, wanted, strict=True)]
            if all(spans):
                file = self.file(file_name)
                source, destination = (
                    tuple(slice(s.start - o.start, s.stop - o.start) for s, o in zip(spans, outer, strict=True))
                    for outer in (box, wanted)
                )
                found.append(Piece(file, name, box, file.notes.get("blocks", {}).get(name, block), source, destination))
        if sum(math.prod(s.stop - s.start for s in each.source) for each in found) != math.prod(map(len, wanted)):
            raise Error(
                f"The files in {self.folder} do not hold all of {name}. {self.path} may be damaged. "
                "Copy the folder again."
            )
        return found

    def _candidates(self, entry: dict[str, Any], wanted: Box) -> list[tuple[str, Box, list[int] | None]]:
        if "pieces" not in entry:
            shards = self.layouts[entry["layout"]].shards(entry["shape"], wanted)
            return [(manifest.file_name(rank, self.content["token"]), box, None) for rank, box in shards]
        boxes = (zip(each["offset"], each["shape"], strict=True) for each in entry["pieces"])
        return [
            (each["file"], [range(start, start + size) for start, size in box], each.get("block"))
            for each, box in zip(entry["pieces"], boxes, strict=True)
        ]

    def is_moment(self, piece: Piece) -> bool:
        return piece.name in self.moments[piece.file]

    def fill(self, target: Tensor, name: str, wanted: Box) -> Tensor:
        for piece in self.pieces(name, wanted):
            target[piece.destination].copy_(piece.values())
        return target
