"""What one rank has to say about a model, its optimizers and `extra`, and which of their tensors it writes."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge.adapters import gather_weight, optimizer_states
from fp8bridge.checkpoint import optimizers, pieces, trees, weights
from fp8bridge.errors import Error
from fp8bridge.formats.source import origin
from fp8bridge.io import files
from fp8bridge.kernels.scaling import has_nan_codes
from fp8bridge.parallel import dtensors
from fp8bridge.planning.state import State
from fp8bridge.tensor import stacks
from fp8bridge.tensor.wrappers import is_fp8, unpack


class Contents:
    """The leader of the ranks describes the state for all. The others only show, by digests, that theirs is alike."""

    def __init__(self, state: State, optimizer: Any, extra: object, rank: int, ranks: list[int]) -> None:
        self.rank, self.ranks, self.layouts = rank, ranks, pieces.ShardLayouts(ranks[0])
        model = {name: each for name, each in state.tensors.items() if name not in state.ties}
        for name, each in model.items():
            _check_weight(name, dtensors.local_part(each))
        encoder = trees.Encoder(state)
        self.description: dict[str, Any] = {"layers": state.layers(), "model": list(model), "ties": state.ties}
        self.description["float_experts"] = []  # release 0.1 reads this key
        if (source := origin.known_in(state.model)) is not None:
            self.description["origin"] = dataclasses.asdict(source)
        self.description["scalings"] = weights.scalings(model)
        self.description["weight_casts"] = weights.weight_casts(state)
        self.description["objects"] = {name: encoder.encode(each, name) for name, each in state.objects.items()}
        objects = len(encoder.tensors)
        self.description["optimizers"] = optimizers.describe(optimizer, encoder)
        moments = list(encoder.tensors)[objects:]
        self.extra = encoder.encode(extra, "extra")
        extras = list(encoder.tensors)[objects + len(moments) :]
        self.tensors, self.likes, self.model_names = model | encoder.tensors, encoder.likes, set(model)
        for name, each in self.tensors.items():
            _check_tensor(name, each)
        by_layout = {id(self.layouts.of(each)): name for name, each in self.tensors.items()}
        for name in by_layout.values():
            if not set(self.layouts.of(self.tensors[name]).ranks) <= set(ranks):
                raise Error(f"{name} is sharded over ranks that the model is not. Pass its full_tensor() instead.")
        self.extra_digests: dict[str, str] = {}
        self.digests: dict[str, str] = {}
        if len(ranks) > 1:
            self._make_digests(list(model), moments, extras)

    def _make_digests(self, model: list[str], moments: list[str], extras: list[str]) -> None:
        sharded = {name for name, each in self.tensors.items() if dtensors.is_sharded(each)}
        self.extra_digests = {name: self._by_value(name) for name in extras if name not in sharded}
        self.extra_digests[""] = _digest(self.extra)
        # Beside a sharded model, a plain tensor in an optimizer may be one rank's part, of which nothing else tells.
        plain = [name for name in moments if name not in sharded and self.tensors[name].dim()]
        suspects = plain if sharded.intersection(model) else []
        self.digests = {
            "model": self._by_form(model),
            "optimizer state": self._by_form(moments) + _digest([self._by_value(name) for name in suspects]),
            "sharded tensors in extra": self._by_form(sharded.intersection(extras)),
        }

    def _by_form(self, names: Iterable[str]) -> str:
        tensors = ((name, self.tensors[name]) for name in sorted(names))
        return _digest([(name, each.shape, pieces.cuts_of(each)) for name, each in tensors])

    def _by_value(self, name: str) -> str:
        tensor = self.tensors[name]
        parts = (files.as_bytes(each) for each in optimizer_states.moment(tensor) or [tensor] if each is not None)
        return _digest([str(tensor.dtype), tensor.shape, [hashlib.sha256(each).hexdigest() for each in parts]])

    def settle(self) -> None:
        """Makes pending sums, which is a collective."""
        self.tensors = {name: dtensors.settled(each) for name, each in self.tensors.items()}

    def manifest(self) -> dict[str, Any]:
        numbers: dict[pieces.ShardLayout, int] = {}
        known: dict[int, int] = {}
        entries = {}
        for name, each in self.tensors.items():
            layout = self.layouts.of(each)
            if id(layout) not in known:
                known[id(layout)] = numbers.setdefault(layout, len(numbers))
            entries[name] = self._entry(name) | {"layout": known[id(layout)]}
        described = [layout._asdict() for layout in numbers]
        return self.description | {"extra": [self.extra], "tensors": entries, "layouts": described}

    def _entry(self, name: str) -> dict[str, Any]:
        tensor: Any = self.tensors[name]
        local = dtensors.local_part(tensor)
        dtype = unpack(local).codes.dtype if is_fp8(local) else tensor.dtype
        entry = {"dtype": str(dtype).removeprefix("torch."), "shape": list(tensor.shape)}
        if name in self.likes:
            return entry | {"like": self.likes[name]}
        if dtensors.is_sharded(tensor) and name not in self.model_names:
            names = tensor.device_mesh.mesh_dim_names or [""] * tensor.device_mesh.ndim
            dims = (getattr(each, "dim", None) for each in tensor.placements)
            entry["placements"] = list(zip(names, dims, strict=True))
        return entry

    def own_file(self, leaders_extra: dict[str, str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the notes of this rank's file. What its `extra` shares with the leader's is saved once."""
        differing = {name for name, digest in self.extra_digests.items() if leaders_extra.get(name) != digest}
        tensors: dict[str, Tensor] = {}
        notes: dict[str, Any] = {"blocks": {}, "moments": []}
        if differing:
            notes["extra"] = {"value": self.extra, "tensors": {name: self._entry(name) for name in differing - {""}}}
        writes = {id(layout): self.rank in layout.ranks for layout in map(self.layouts.of, self.tensors.values())}
        for name, each in self.tensors.items():
            local = gather_weight.unwrapped(dtensors.local_part(each))
            if not local.numel() or not (name in differing or writes[id(self.layouts.of(each))]):
                continue
            if is_fp8(local):
                codes, tensors[name + pieces.SCALE], notes["blocks"][name] = unpack(local)
                local = codes.reshape(local.shape)
            elif moment := optimizer_states.moment(local):
                local, tensors[name + pieces.SCALE] = moment.codes, moment.scale
                tensors |= {} if moment.table is None else {name + pieces.TABLE: moment.table}
                notes["moments"].append(name)
            tensors[name] = local
        return tensors, notes


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _check_weight(name: str, local: Tensor) -> None:
    is_matrix = is_fp8(local) and unpack(local).codes.shape == (*local.shape[:1], local.shape[1:].numel())
    is_matrix |= stacks.is_stack(local)
    if not (is_matrix or type(gather_weight.unwrapped(local)) in (Tensor, nn.Parameter)):
        raise Error(f"A checkpoint cannot hold {name}, a {type(local).__name__}. Use the model's own format.")
    if is_matrix and not local.is_meta and has_nan_codes(unpack(local).codes):
        raise Error(f"{name} holds a NaN code, so it could not be loaded again. Quantize finite weights.")


def _check_tensor(name: str, tensor: Tensor) -> None:
    local = dtensors.local_part(tensor)
    if local.is_meta:
        raise Error(f"{name} is on the meta device. Load the model's weights first.")
    if local.layout != torch.strided or local.is_nested or files.dtype_name(local.dtype) is None:
        raise Error(f"A checkpoint cannot hold {name}, which is {local.layout}, of {local.dtype}. Convert it first.")
    if dtensors.is_interleaved(tensor) or local.shape != tuple(map(len, dtensors.box(tensor))):
        raise Error(f"A checkpoint cannot hold {name}, whose shards are not plain chunks. Use the model's own format.")
