"""The modules of a model that own a weight matrix, and what kind each is."""

import collections
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fp8bridge.adapters.protocol import Site
from fp8bridge.parallel import dtensors
from fp8bridge.scaled.layers import is_conv1d


@dataclass(frozen=True)
class Owner:
    module: nn.Module
    names: list[str]  # more than one if the module is registered in several places
    parents: list[nn.Module | None]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_linear(self) -> bool:
        return _is_linear(self.module)

    @property
    def is_transposed(self) -> bool:
        return is_conv1d(type(self.module))

    @property
    def weight(self) -> torch.Tensor:
        weight = self.module.weight
        assert isinstance(weight, torch.Tensor)
        return weight

    def matrices(self) -> list[nn.Parameter]:
        return _matrices(self.module)

    def site(self, device: torch.device | None = None, shard_dim: int | None = None) -> Site:
        """Where the layer runs now, or will run once it is moved and sharded."""
        weight = self.weight
        rows, columns = weight.shape
        shard_dim = dtensors.shard_dim(weight) if shard_dim is None else shard_dim
        if self.is_transposed:
            rows, columns, shard_dim = columns, rows, None if shard_dim is None else 1 - shard_dim
        return Site(device or weight.device, weight.dtype, (rows, columns), shard_dim)


def owners(model: nn.Module) -> list[Owner]:
    modules = dict(model.named_modules(remove_duplicate=False))
    names = collections.defaultdict(list)
    for name, module in modules.items():
        if _is_linear(module) or _matrices(module):
            names[module].append(name)
    return [
        Owner(module, aliases, [modules[name.rpartition(".")[0]] if name else None for name in aliases])
        for module, aliases in names.items()
    ]


def element_count(chosen: list[Owner]) -> int:
    """A tied weight counts once."""
    return sum({id(matrix): matrix.numel() for owner in chosen for matrix in owner.matrices()}.values())


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(type(module))


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters(recurse=False) if not is_lazy(p) and p.dim() >= 2]
