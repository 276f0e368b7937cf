"""Optimizers that hold other optimizers: Accelerate's proxy, Lookahead, SAM."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from fp8bridge.errors import Error


def wrapped(optimizer: Any) -> dict[str, Any]:
    """The optimizers among its attributes, and in its lists and dicts."""
    found: dict[str, Any] = {}
    for name, value in getattr(optimizer, "__dict__", {}).items():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
        for key, each in ((name, value), *((f"{name}.{index}", item) for index, item in enumerate(items))):
            if isinstance(each, Optimizer) and each is not optimizer and each not in found.values():
                found[key] = each
    return found


def family(optimizer: Any) -> Iterator[Any]:
    yield optimizer
    for inner in wrapped(optimizer).values():
        yield from family(inner)


def behind_proxies(optimizer: Any) -> Any:
    """A proxy adds no state, so a run that was saved with one resumes without it."""
    inner = list(wrapped(optimizer).values())
    if not inner and not isinstance(optimizer, Optimizer):
        raise Error(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}. Put other state in extra=.")
    if len(inner) != 1 or hasattr(optimizer, "consolidate_state_dict"):
        return optimizer
    shares_state = getattr(optimizer, "state", None) is inner[0].state
    is_proxy = not hasattr(optimizer, "state_dict") or (
        shares_state and optimizer.state_dict().keys() == inner[0].state_dict().keys()
    )
    return behind_proxies(inner[0]) if is_proxy else optimizer


def param_groups(optimizer: Any) -> list[dict[str, Any]]:
    groups = getattr(optimizer, "param_groups", None)
    return [group for each in wrapped(optimizer).values() for group in param_groups(each)] if groups is None else groups


def saved_part(optimizer: Any, saved: dict[str, Any]) -> Any:
    """Format 1 has only the inner one, as does a run that had no wrapper yet."""
    optimizer = behind_proxies(optimizer)
    return next((each for each in family(optimizer) if type(each).__name__ == saved["class"]), optimizer)


def pairs(optimizer: Any, saved: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each optimizer that has state of its own in the checkpoint, with that state. Inner ones come first."""
    optimizer = saved_part(optimizer, saved)
    inner = wrapped(optimizer)
    for attribute, theirs in saved.get("wrapped", {}).items():
        if attribute not in inner:
            raise Error(
                f"The checkpoint's {saved['class']} wraps a {theirs['class']} as .{attribute}. "
                "Build the optimizer as it was when you saved."
            )
        yield from pairs(inner[attribute], theirs)
    yield optimizer, saved


@contextlib.contextmanager
def staying_linked(optimizer: Any) -> Iterator[None]:
    """Loading gives an optimizer new tables. A wrapper that kept the old ones would no longer set the learning rate."""
    links = [
        (outer, inner, table)
        for outer in family(optimizer)
        for inner in wrapped(outer).values()
        for table in ("param_groups", "state")
        if vars(outer).get(table) is getattr(inner, table)
    ]
    yield
    for outer, inner, table in reversed(links):
        setattr(outer, table, getattr(inner, table))
