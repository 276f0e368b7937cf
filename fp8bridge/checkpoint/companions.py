"""Reading the tensors beside the model's, an optimizer's or those in `extra`, laid out for the present mesh."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8bridge.adapters import optimizer_states
from fp8bridge.checkpoint import files, pieces
from fp8bridge.checkpoint.pieces import Checkpoint, Piece
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors
from fp8bridge.planning.state import State


class Companions:
    def __init__(self, checkpoint: Checkpoint, state: State) -> None:
        self.checkpoint, self.state, self.mesh = checkpoint, state, dtensors.mesh_of(state.model)

    def check(self, name: str, optimizers: Sequence[Any] = ()) -> Tensor:
        """Checks all the bytes that `read` will take, and returns a stand-in."""
        like, shape = self._like(name), self.checkpoint.entries[name]["shape"]
        if math.prod(shape) > sum(each["size"] for each in self.checkpoint.listed.values()):
            raise Error(
                f"{self.checkpoint.path} is damaged: {name} is {shape}, more than its files hold. Copy it again."
            )
        is_alike = like is not None and list(like.shape) == shape
        for piece in self.checkpoint.pieces(name, dtensors.box(like if is_alike else self._empty(name, like))):
            piece.values()
            if self.checkpoint.is_moment(piece):
                piece.scales(), _table(piece)
        return torch.empty((), dtype=self.checkpoint.dtype(name), device="cpu")

    def read(self, name: str, optimizers: Sequence[Any] = ()) -> Tensor:
        like, key = self._like(name), name.rpartition("/")[2].strip("'")
        made = () if like is None else (optimizer_states.new_moment(each, like, key) for each in optimizers)
        tensor = next((each for each in made if each is not None), None)
        tensor = self._empty(name, like) if tensor is None else tensor
        local = dtensors.local_part(tensor)
        found = self.checkpoint.pieces(name, dtensors.box(tensor))
        if not self._copied_exactly(local, found):
            is_plain = type(local) is Tensor
            floats = local if is_plain else torch.empty(local.shape, dtype=torch.float32, device=local.device)
            for piece in found:
                floats[piece.destination].copy_(_values(piece) if self.checkpoint.is_moment(piece) else piece.values())
            if floats is not local:
                local.copy_(floats)
        return tensor

    def _like(self, name: str) -> Tensor | None:
        return self.state.tensors.get(self.checkpoint.entries[name].get("like", ""))

    def _empty(self, name: str, like: Tensor | None) -> Tensor:
        entry, dtype = self.checkpoint.entries[name], self.checkpoint.dtype(name)
        if "placements" in entry and self.mesh is not None:
            return dtensors.empty_over(self.mesh, dict(entry["placements"]), entry["shape"], dtype)
        like_entry = self.checkpoint.entries.get(entry.get("like", ""), {})
        if like is not None and name.startswith("optimizer") and entry["dtype"] == like_entry.get("dtype"):
            dtype = like.dtype  # it follows a model that is loaded in another dtype
        return dtensors.empty_beside(like, entry["shape"], dtype)

    def _copied_exactly(self, local: Tensor, found: list[Piece]) -> bool:
        """Codes are not rounded again where each new block lies within old ones of a single scale."""
        moment = optimizer_states.moment(local)
        if moment is None or not all(map(self.checkpoint.is_moment, found)):
            return False
        if (
            len(found) == 1
            and tuple(map(len, found[0].box)) == local.shape
            and len(found[0].scales()) == len(moment.scale)
        ):
            scales = found[0].scales()[:, None]
        else:
            scales = torch.empty(local.shape, dtype=torch.float32, device="cpu")
            for piece in found:
                scales[piece.destination] = _element_scales(piece)
            scales = scales.view(len(moment.scale), -1)
        if not (scales == scales[:, :1]).all():
            return False
        moment.scale.copy_(scales[:, 0])
        for piece in found:
            moment.codes[piece.destination].copy_(piece.values())
        return True


def _table(piece: Piece) -> Tensor | None:
    key = piece.name + pieces.TABLE
    return files.read(piece.file, key) if key in piece.file.notes["checksums"] else None


def _values(piece: Piece) -> Tensor:
    codes, table = piece.values(), _table(piece)
    return (codes.float() if table is None else table[codes.int()]) * _element_scales(piece)


def _element_scales(piece: Piece) -> Tensor:
    flat, size = torch.zeros((), dtype=torch.int64, device="cpu"), 1
    for span, part in zip(piece.box, piece.source, strict=True):
        flat, size = flat[..., None] * len(span) + torch.arange(part.start, part.stop, device="cpu"), size * len(span)
    scales = piece.scales()
    return scales[flat // (size // len(scales))]
