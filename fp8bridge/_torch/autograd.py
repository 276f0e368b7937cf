"""Asking autograd what it is doing."""

from collections.abc import Callable
from typing import Any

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


def in_transform() -> bool:
    """Returns whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> Any:
    """Returns a context in which new tensors are plain ones."""
    return torch._C._DisableFuncTorch()


def running_node() -> Any:
    """Returns the node whose backward is running, or None. That of a Python function is its `ctx`."""
    return torch._C._current_autograd_node()


def next_node_number() -> int:
    """Autograd numbers its nodes in the order of their making."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int:
    """-1 outside a backward."""
    node = running_node()
    return -1 if node is None else number_of(node)


def after_backward(callback: Callable[[], object]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write to the tensor, or to a view of it."""
    return tensor._version


def number_of(node: Any) -> int:
    """The greatest of all for a leaf's node."""
    return int(node._sequence_nr())


def exponent_of(node: Any) -> float:
    """Returns the number that the node of a `pow` has raised its tensor to."""
    exponent: float = node._saved_exponent
    return exponent


def shows_saved_tensor_hooks() -> bool:
    return hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost pair, which is the only one that autograd calls."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)
