"""One forward of a model inside Transformer Engine's autocast, remembered for a recomputation in the backward."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fp8bridge._torch import autograd
from fp8bridge.adapters.te import package


@dataclass
class Pass:
    first_node: int  # autograd numbers its nodes in the order of their making
    updates_gradient_history: bool = False


class _Now(threading.local):
    running: Pass | None = None


_now = _Now()
_updated_by: list[int | None] = [None]


@contextlib.contextmanager
def begin(recipe: Any, group: Any, is_root: bool) -> Iterator[Pass]:
    """Leaving the outermost autocast advances the history of delayed scaling, so only the outermost caller enters."""
    with contextlib.ExitStack() as stack:
        if not package.is_in_autocast():
            stack.enter_context(package.autocast(True, recipe, group))
        if _now.running is None:
            # A reentrant checkpoint makes its node first, and then runs the forward without grad.
            first_node = autograd.next_node_number() - (not torch.is_grad_enabled())
            _now.running = Pass(first_node if is_root else -1)
            stack.callback(setattr, _now, "running", None)
        # Transformer Engine gives this duty to its first layer, which a reentrant checkpoint runs without a graph.
        _now.running.updates_gradient_history |= package.state().is_first_fp8_module()
        yield _now.running


@contextlib.contextmanager
def replay(enabled: bool, recipe: Any, group: Any) -> Iterator[None]:
    """An autocast that advances no history: the outer one is off, and the inner one is not outermost."""
    with package.autocast(False, recipe, group), package.autocast(enabled, recipe, group):
        package.state().is_first_fp8_module()
        yield


def update_after_backward(*unused: object) -> None:
    if _updated_by[0] != autograd.current_backward():
        _updated_by[0] = autograd.current_backward()
        autograd.after_backward(lambda: package.state().reduce_and_update_fp8_tensors(forward=False))
