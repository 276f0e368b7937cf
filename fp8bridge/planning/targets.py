"""The weights of a model that could be in FP8, and what `prepare` has decided for each.

A target is a module, the name of one of its parameters, and its kind.
"""

import collections
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fp8bridge import adapters, records
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.adapters.protocol import Scheme, Site
from fp8bridge.kernels.scaling import Cast, block_count
from fp8bridge.layers import calls, kinds, strict
from fp8bridge.parallel import dtensors, meshes
from fp8bridge.tensor import stacks
from fp8bridge.tensor.collectives import gathered_block
from fp8bridge.tensor.wrappers import WRAPPERS, is_fp8, unpack
from fp8bridge.ties import Place

FsdpRecords = dict[Place, Any]
Claims = dict[nn.Module, dict[str, kinds.Kind]]

_INSIDE_PEFT_WRAPPERS = re.compile(r"(\.(base_layer|original_module|modules_to_save\.[^.]+))+$")


@dataclass(frozen=True, eq=False)
class Target:
    module: nn.Module
    parameter: str
    kind: kinds.Kind | None  # None for a matrix that no kind claims
    paths: list[str]  # of the module: more than one if it is registered in several places
    parents: list[nn.Module | None]
    before_peft: dict[str, nn.Module | None]  # the paths that it had before PEFT wrapped it, each with its parent
    suffix: str = ""  # tells it from the weights that a kind claims, which share the module's name

    @property
    def name(self) -> str:
        return (self.paths[0] + self.suffix).lstrip(".")

    @property
    def is_linear(self) -> bool:
        return self.kind is not None and self.kind.is_linear

    @property
    def is_stack(self) -> bool:
        return self.kind is not None and self.kind.is_stack

    @property
    def takes_recipe(self) -> bool:
        return self.kind is not None and self.kind.takes_recipe

    @property
    def weight(self) -> torch.Tensor:
        weight = own_parameters(self.module).get(self.parameter)  # the attribute may be masked or quantized
        weight = getattr(self.module, self.parameter) if weight is None else weight
        assert isinstance(weight, torch.Tensor)
        return weight

    @property
    def matrix(self) -> torch.Tensor | None:
        """The parameter, unless it is computed, lazy or flattened."""
        return _matrices(self.module).get(self.parameter)

    @property
    def shape(self) -> tuple[int, ...]:
        """FSDP1 flattens a weight between forwards."""
        if self.weight.dim() > 1 or self.kind is None:
            return tuple(self.weight.shape)
        return self.kind.declared_shape(self.module, self.parameter)

    @property
    def place(self) -> Place:
        return self.module, self.parameter

    @property
    def keys(self) -> list[str]:
        """Those of the weight in a state dict."""
        return [f"{path}.{self.parameter}".lstrip(".") for path in self.paths]

    def tp_layout(self, held: FsdpRecords) -> Any:
        return tp_layout(self.module, self.parameter, held)

    def site(self, held: FsdpRecords) -> Site:
        """Where the layer runs now."""
        kind, weight, record = self.kind or kinds.LINEAR, self.weight, held.get(self.place)
        if self.is_stack:
            stack = stacks.of(dtensors.local_part(weight if record is None else record.sharded_param))
            form = stack and Cast((stack.t() if kind.is_transposed else stack).block, stack.codes.dtype)
            return Site(weight.device, weight.dtype, self.shape[1:], stored=form, experts=self.module)
        outputs, inputs = self.shape[0], math.prod(self.shape[1:])
        site = Site(weight.device, weight.dtype, (inputs, outputs) if kind.matrix_dim(0) else (outputs, inputs))
        if record is not None and fsdp.shard_count(record) > 1:
            site = site._replace(shard_dim=kind.matrix_dim(record.fsdp_placement.dim))
        for mesh_dim, dim in dtensors.cuts(layout := self.tp_layout(held))[:1]:
            site = site._replace(tp_dim=kind.matrix_dim(dim), tp_size=layout.device_mesh.size(mesh_dim))
        if is_fp8(local := dtensors.local_part(weight if record is None else record.sharded_param)):
            block, form = unpack(local).block, unpack(local).form()
            if site.shard_dim is not None:
                block = gathered_block(block, block_count(fsdp.gathered_shape(record)[0], fsdp.shard_count(record)))
            stored = form._replace(block=(block[1], block[0]) if kind.matrix_dim(0) else block)
            site = site._replace(stored=stored, activation=WRAPPERS[type(local)].recipe(local).activation)
        return site


def find(model: nn.Module, claims: Claims | None = None) -> list[Target]:
    """`claims` gives kinds to modules that have none yet."""
    modules, paths = dict(model.named_modules(remove_duplicate=False)), collections.defaultdict(list)
    for path, module in modules.items():
        paths[module].append(path)
    found = []
    for module, own_paths in paths.items():
        claimed, matrices = (claims or {}).get(module) or kinds.claimed(module), _matrices(module)
        parents = [_parent(modules, path) for path in own_paths]
        outer_paths = (_INSIDE_PEFT_WRAPPERS.sub("", path) for path in own_paths)
        before_peft = {path: _parent(modules, path) for path in outer_paths}
        has_kind = not matrices.keys().isdisjoint(claimed)
        for name in claimed | matrices:
            if name in matrices or claimed[name].is_linear or fsdp.is_managed(module):
                suffix = f".{name}" if has_kind and name not in claimed else ""
                found.append(Target(module, name, claimed.get(name), own_paths, parents, before_peft, suffix))
    return found


def _parent(modules: dict[str, nn.Module], path: str) -> nn.Module | None:
    return modules[path.rpartition(".")[0]] if path else None


def tp_layout(module: nn.Module, parameter: str, held: FsdpRecords) -> Any:
    """A weight as its forward sees it, or FSDP's description of that."""
    if (record := held.get((module, parameter))) is not None:
        return fsdp.tp_spec(record)
    weight = own_parameters(module).get(parameter)
    names = getattr(getattr(weight, "device_mesh", None), "mesh_dim_names", None)
    return None if fsdp.is_managed(module) and names not in [(each,) for each in meshes.TENSOR_PARALLEL] else weight


def element_count(chosen: Iterable[Target]) -> int:
    """A tied weight counts once."""
    counts = {}
    for target in chosen:
        if (matrix := target.matrix) is not None:
            counts[id(matrix)] = matrix.numel()
        elif target.kind is not None and fsdp.is_managed(target.module):
            counts[id(target)] = math.prod(target.kind.declared_shape(target.module, target.parameter))
    return sum(counts.values())


def _matrices(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: p for name, p in own_parameters(module).items() if p is not None and not is_lazy(p) and p.dim() >= 2}


def mark(target: Target, decision: Scheme | str | None, need: object = None) -> None:
    """A scheme for a converted weight, the reason for a skipped one. `need` keeps its patches on while it lives."""
    record = records.of(target.module)
    decisions = {**record.decisions, target.suffix: decision if isinstance(decision, Scheme | None) else str(decision)}
    records.update(target.module, decisions=decisions, need=decision and (need or record.need))
    if target.kind is not None and not isinstance(decision, Scheme):
        calls.forget(target.module)
        strict.leave(target.module)


def decision_on(target: Target) -> Scheme | str | None:
    """None if `prepare` has not seen it."""
    return records.of(target.module).decisions.get(target.suffix)


def was_stored(target: Target) -> bool:
    return isinstance(decision := decision_on(target), Scheme) and decision.mode == "inference"


def skip_reason(target: Target) -> str | None:
    return decision if isinstance(decision := decision_on(target), str) else None


def scheme_of(target: Target) -> Scheme | None:
    """The layer itself has the last word, because its weight may have been replaced since."""
    found, decision = adapters.existing_scheme(target.module, target.parameter), decision_on(target)
    if not (found and isinstance(decision, Scheme)) or (decision.backend, decision.mode) != (found.backend, found.mode):
        return found
    is_decided = decision.recipe in (found.recipe, "custom")
    return decision._replace(recipe=found.recipe, fp8_gradients=found.fp8_gradients) if is_decided else found


def float_reason(target: Target) -> str | None:
    """Why a weight that `prepare` converted does not run in FP8 after all."""
    if not isinstance(decision_on(target), Scheme) or scheme_of(target) is not None:
        return None
    return "its weight has been replaced by a float one" if was_stored(target) else "its FP8 has been switched off"
