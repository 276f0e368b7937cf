"""The modules of a model that own a weight matrix, and what kind each is."""

import collections
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fp8bridge.adapters.protocol import Site
from fp8bridge.layers.classes import is_conv1d
from fp8bridge.parallel import dtensors, fsdp, fsdp_state

Records = dict[tuple[nn.Module, str], Any]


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
    def is_convolution(self) -> bool:
        return isinstance(self.module, nn.modules.conv._ConvNd)

    @property
    def is_transposed(self) -> bool:
        return is_conv1d(type(self.module))

    @property
    def weight(self) -> torch.Tensor:
        weight: object = self.module._parameters.get("weight")  # the attribute may be masked or quantized
        weight = self.module.weight if weight is None else weight
        assert isinstance(weight, torch.Tensor)
        return weight

    def matrices(self) -> list[nn.Parameter]:
        return _matrices(self.module)

    def tp_layout(self, records: Records) -> Any:
        """The weight as its forward sees it, or FSDP's description of that."""
        record = records.get((self.module, "weight"))
        if record is not None:
            return fsdp_state.tp_spec(record)
        names = getattr(getattr(self.weight, "device_mesh", None), "mesh_dim_names", None)
        return None if fsdp.is_managed(self.module) and names != ("tp",) else self.weight

    def site(self, records: Records) -> Site:
        """Where the layer runs now."""
        weight, record = self.weight, records.get((self.module, "weight"))
        cuts = dtensors.cuts(self.tp_layout(records))
        dims = [record.fsdp_placement.dim if record and fsdp_state.shard_count(record) > 1 else None]
        dims.append(cuts[0][1] if cuts else None)
        if self.is_transposed:
            dims = [None if dim is None else 1 - dim for dim in dims]
        return Site(weight.device, weight.dtype, self.shape[:: -1 if self.is_transposed else 1], *dims)  # type: ignore[arg-type]

    @property
    def shape(self) -> tuple[int, ...]:
        """FSDP1 flattens a weight between forwards."""
        module: Any = self.module
        if self.weight.dim() > 1:
            return tuple(self.weight.shape)
        if not self.is_linear:
            return module.out_channels, module.in_channels // module.groups, *module.kernel_size
        return (module.nx, module.nf) if self.is_transposed else (module.out_features, module.in_features)


def owners(model: nn.Module) -> list[Owner]:
    modules = dict(model.named_modules(remove_duplicate=False))
    names = collections.defaultdict(list)
    for name, module in modules.items():
        if (
            _is_linear(module)
            or _matrices(module)
            or (isinstance(module, nn.modules.conv._ConvNd) and fsdp.is_managed(module))
        ):
            names[module].append(name)
    return [
        Owner(module, aliases, [modules[name.rpartition(".")[0]] if name else None for name in aliases])
        for module, aliases in names.items()
    ]


def element_count(chosen: list[Owner]) -> int:
    """A tied weight counts once."""
    counts = {id(matrix): matrix.numel() for owner in chosen for matrix in owner.matrices()}
    flattened = (
        owner
        for owner in chosen
        if (owner.is_linear or owner.is_convolution) and fsdp.is_managed(owner.module) and not owner.matrices()
    )
    return sum(counts.values()) + sum(math.prod(owner.shape) for owner in flattened)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(type(module))


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters(recurse=False) if not is_lazy(p) and p.dim() >= 2]
