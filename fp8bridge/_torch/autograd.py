"""Asking autograd what it is doing."""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad


def current_backward() -> int | None:
    """The number of the backward that this code is called from, as a hook or a recomputed forward is."""
    number: int = torch._C._current_graph_task_id()
    return None if number == -1 else number


def in_backward() -> bool:
    return current_backward() is not None


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def next_node_number() -> int:
    """Autograd numbers its nodes in the order of their making."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int:
    """-1 outside a backward."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def after_backward(callback: Callable[[], object]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]
