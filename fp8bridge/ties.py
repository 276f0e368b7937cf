"""Which modules hold the same parameter. Everything that must keep a tie asks here."""

import collections
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from torch import nn

from fp8bridge._torch.modules import own_parameters

_Name = TypeVar("_Name")
Place = tuple[nn.Module, str]  # a module, and the name of one of its own tensors


class Holder(NamedTuple):
    path: str
    module: nn.Module
    parameter: str


def by_identity(named: Iterable[tuple[_Name, object]]) -> dict[int, list[_Name]]:
    """The names of each object, under its `id`. It keeps no reference, so a replaced weight is freed at once."""
    names = collections.defaultdict(list)
    for name, each in named:
        names[id(each)].append(name)
    return dict(names)


def holders(model: nn.Module) -> dict[int, list[Holder]]:
    """Every place of each parameter. A module that is registered twice counts twice."""
    return by_identity(
        (Holder(path, module, name), parameter)
        for path, module in model.named_modules(remove_duplicate=False)
        for name, parameter in own_parameters(module).items()
        if parameter is not None
    )
