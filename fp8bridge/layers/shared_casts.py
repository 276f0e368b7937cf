"""The modules within whose call sibling layers share the cast of an input.

A write through `.data` or NumPy leaves no trace, and would make that cast stale. So it is shared only while nothing but
the code of a few known packages runs.
"""

import functools
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from fp8bridge import records
from fp8bridge._torch import modules
from fp8bridge.kernels import cast_cache
from fp8bridge.parallel import forwards

_KNOWN = {"torch", "transformers", "diffusers", "peft", "fp8bridge"}
_KNOWN |= {
    "builtins",
    "abc",
    "typing",
    "huggingface_hub",
    "kernels",
}  # from which they take base classes and decorators


def enter(block: nn.Module) -> None:
    """It takes over the block's call, because an interrupt would skip a closing hook."""
    if _has_known_class(block):
        records.update(block, shares_casts=True)
        if modules.replaced_call(block) is None:
            modules.replace_call(block, call)


def leave(block: nn.Module) -> None:
    if records.of(block).shares_casts:
        records.update(block, shares_casts=False)
    if modules.replaced_call(block) is call:
        modules.replace_call(block, None)


def call(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Checks at each call, since a hook or a module may have been added. Pickled models name this function."""
    if is_compiling() or not records.of(block).shares_casts or not _is_safe(block):
        return modules.original_call(block, *args, **kwargs)
    try:
        cast_cache.reset(is_open=True)
        return modules.original_call(block, *args, **kwargs)
    finally:
        cast_cache.reset(is_open=False)


def _is_safe(block: nn.Module) -> bool:
    pending, functions = [block], modules.forward_hooks(None)
    while pending:
        module = pending.pop()
        if not _has_known_class(module):
            return False
        functions += modules.forward_hooks(module)
        functions += [vars(module)["forward"]] if "forward" in vars(module) else []
        pending += [child for child in modules.own_children(module).values() if child is not None]
    return all(map(_is_known, functions))


def _has_known_class(module: nn.Module) -> bool:
    cls: Any = type(module)
    return _is_known_class(cls, cls.forward)  # someone may replace the forward of a known class


@functools.cache
def _is_known_class(cls: type, forward: object) -> bool:
    """A converted layer is judged by the class that it had before."""
    original: Any = getattr(cls, "fp8_origin", [cls])[0]
    return all(map(_is_known, (*original.__mro__, forward, original.forward)))


def _is_known(code: Any) -> bool:
    """Takes a class or a function. A wrapper from `functools.wraps` poses as what it wraps, so its globals decide."""
    code = forwards.without_method(code)
    if isinstance(code, functools.partial):
        return _is_known(code.func) and all(_is_known(each) for each in code.args if _is_function(each))
    owner = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None) or ""
    is_around_known = not hasattr(code, "__wrapped__") or _is_known(code.__wrapped__)
    return owner.partition(".")[0] in _KNOWN and is_around_known


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, nn.Module)
