"""What `prepare` leaves on each module that it decided on. It travels with copies, wrappers and parts of the model."""

from torch import nn

from fp8bridge import adapters
from fp8bridge.adapters.protocol import Scheme

_MARK = "_fp8bridge"


def leave(module: nn.Module, decision: Scheme | str, need: object = None) -> None:
    """A scheme for a converted layer, the reason for a skipped one. `need` keeps its patches on while it lives."""
    vars(module)[_MARK] = decision
    if need is not None:
        vars(module)[f"{_MARK}_need"] = need


def is_marked(module: nn.Module) -> bool:
    return _MARK in vars(module)


def skip_reason(module: nn.Module) -> str | None:
    mark = vars(module).get(_MARK)
    return mark if isinstance(mark, str) else None


def scheme_of(module: nn.Module) -> Scheme | None:
    """The layer itself has the last word, because its weight may have been replaced since."""
    carried, mark = adapters.carried(module), vars(module).get(_MARK)
    if carried and isinstance(mark, Scheme) and mark[:2] == carried[:2] and mark.recipe in (carried.recipe, "custom"):
        return mark._replace(recipe=carried.recipe)
    return carried
