"""What `prepare` leaves on each module that it decided on. It travels with copies, wrappers and parts of the model."""

from torch import nn

from fp8bridge import adapters
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.layers.classes import UNCALLED
from fp8bridge.planning.targets import Target

_MARK = "_fp8bridge"


def leave(target: Target, decision: Scheme | str, need: object = None) -> None:
    """A scheme for a converted weight, the reason for a skipped one. `need` keeps its patches on while it lives."""
    vars(target.module)[_MARK + target.suffix] = decision if isinstance(decision, Scheme) else str(decision)
    if need is not None:
        vars(target.module)[f"{_MARK}_need"] = need


def clear(target: Target) -> None:
    for name in (_MARK + target.suffix, f"{_MARK}_need"):
        vars(target.module).pop(name, None)


def need_of(target: Target) -> object:
    return vars(target.module).get(f"{_MARK}_need")


def is_marked(target: Target) -> bool:
    return _mark(target) is not None


def was_stored(target: Target) -> bool:
    return isinstance(mark := _mark(target), Scheme) and mark.mode == "inference"


def skip_reason(target: Target) -> str | None:
    return mark if isinstance(mark := _mark(target), str) else None


def was_skipped_for(module: nn.Module, reason: str) -> bool:
    return bool(vars(module).get(_MARK) == reason)


def scheme_of(target: Target) -> Scheme | None:
    """The layer itself has the last word, because its weight may have been replaced since."""
    found, mark = adapters.existing_scheme(target.module, target.parameter), _mark(target)
    if not (found and isinstance(mark, Scheme)) or (mark.backend, mark.mode) != (found.backend, found.mode):
        return found
    return mark._replace(recipe=found.recipe) if mark.recipe in (found.recipe, "custom") else found


def lapse(target: Target) -> str | None:
    """Why a weight that `prepare` converted does not run in FP8 after all."""
    if not isinstance(_mark(target), Scheme):
        return None
    if scheme_of(target) is not None:
        return "its parent may use its weight, and has not called it" if UNCALLED in vars(target.module) else None
    return "its weight has been replaced by a float one" if was_stored(target) else "its FP8 has been switched off"


def _mark(target: Target) -> Scheme | str | None:
    return vars(target.module).get(_MARK + target.suffix)
