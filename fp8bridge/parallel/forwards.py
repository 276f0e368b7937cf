"""Wrapping the forward of one module object."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def is_replaced(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not type(module).forward


def hook_slots(module: nn.Module) -> list[tuple[Any, str]]:
    """Where the hooks of Accelerate and diffusers keep the class's own forward, which they call and will put back."""
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    slots = [
        (module, "_old_forward"),
        *((each, name) for each in references for name in ("forward", "original_forward")),
    ]
    return [
        (owner, name)
        for owner, name in slots
        if getattr(vars(owner).get(name), "__func__", None) is type(module).forward
    ]


def is_opaque(module: nn.Module) -> bool:
    """Whether the forward has been replaced by one that may not lead to the class's own."""
    return is_replaced(module) and not hook_slots(module)


def wrap(module: nn.Module, around: Callable[..., Any]) -> None:
    """Calls `around(module, forward, ...)`. Not a closure, which in a deep copy would run the original's weights."""
    forward = module.forward
    wrapper = vars(module)["forward"] = functools.partial(around, module, forward)
    # It poses as a method: Accelerate binds `__func__` anew, and Trainer and generate read the signature.
    function = functools.partial(_unbound, around, forward)
    vars(function)["__signature__"] = inspect.signature(type(module).forward)
    vars(wrapper).update(__wrapped__=forward, __func__=function)


def unwrapped(module: nn.Module) -> tuple[list[Callable[..., Any]], Any]:
    """What `wrap` has put around a forward, outermost first, and that forward if it is not the class's own."""
    arounds, forward = [], module.forward
    while isinstance(forward, functools.partial) and len(forward.args) == 2 and forward.args[0] is module:
        arounds.append(forward.func)
        forward = forward.args[1]
    return arounds, None if getattr(forward, "__func__", None) is type(module).forward else forward


def _unbound(around: Callable[..., Any], forward: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return around(module, forward, *args, **kwargs)
