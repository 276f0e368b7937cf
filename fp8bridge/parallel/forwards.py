"""Wrapping the forward of one module object."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def is_replaced(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not type(module).forward


def wrap(module: nn.Module, around: Callable[..., Any]) -> None:
    """Calls `around(module, forward, ...)`. Not a closure, which in a deep copy would run the original's weights."""
    forward = module.forward
    wrapper = vars(module)["forward"] = functools.partial(around, module, forward)
    vars(wrapper)["__wrapped__"] = forward  # Trainer and generate read the signature
