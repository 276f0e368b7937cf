"""Wrapping the forward of one module object."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fp8bridge.errors import Error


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
    forward = without_method(module.forward)
    wrapper = vars(module)["forward"] = functools.partial(around, module, forward)
    # It poses as a method: Accelerate binds `__func__` anew, and Trainer and generate read the signature.
    function = functools.partial(_unbound, around, forward)
    vars(function)["__signature__"] = inspect.signature(type(module).forward)
    vars(wrapper).update(__wrapped__=forward, __func__=function)


@dataclasses.dataclass(frozen=True, eq=False)
class _BlockForward:
    """Holds a wrapped forward behind a bound method. Pickled models name this class."""

    wrapper: Callable[..., Any]
    signature: inspect.Signature

    @property
    def forward(self) -> types.MethodType:
        def forward(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(holder, _BlockForward):  # Accelerate's mixed precision has bound it to the module
                raise Error("A block's forward cannot be bound anew. Give Accelerate the model that you have prepared.")
            return holder.wrapper(*args, **kwargs)

        vars(forward)["__signature__"] = self.signature
        return types.MethodType(forward, self)


def let_blocks_share_graphs(model: nn.Module) -> None:
    """Makes a method of each wrapped forward within a block, so that blocks compiled one by one share a graph.

    The compiler knows a method by its code, but a partial by its identity, and so would compile each block anew.
    """
    if torch.__version__ < "2.10":  # its compiler cannot trace such a method
        return
    lists = [each for each in model.modules() if isinstance(each, (nn.ModuleList, nn.Sequential)) and len(each) > 1]
    for module in {inner for each in lists for block in each for inner in block.modules()}:
        wrapper: Any = vars(module).get("forward")
        if _is_wrapper(wrapper, module) and hasattr(wrapper, "__func__"):  # else it is a partial of the user's
            vars(module)["forward"] = _BlockForward(wrapper, inspect.signature(wrapper.__func__)).forward


def without_method(forward: Any) -> Any:
    """Returns the wrapper that `let_blocks_share_graphs` has made a method of, or any other forward as it is."""
    holder = getattr(forward, "__self__", None)
    return holder.wrapper if isinstance(holder, _BlockForward) else forward


def _is_wrapper(forward: Any, module: nn.Module) -> bool:
    return isinstance(forward, functools.partial) and len(forward.args) == 2 and forward.args[0] is module


def unwrapped(module: nn.Module) -> tuple[list[Callable[..., Any]], Any]:
    """What `wrap` has put around a forward, outermost first, and that forward if it is not the class's own."""
    arounds, forward = [], without_method(module.forward)
    while _is_wrapper(forward, module):
        arounds.append(forward.func)
        forward = forward.args[1]
    return arounds, None if getattr(forward, "__func__", None) is type(module).forward else forward


def _unbound(around: Callable[..., Any], forward: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return around(module, forward, *args, **kwargs)
