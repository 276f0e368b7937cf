"""Asking autograd what it is doing. torch has no public way to."""

import torch


def running() -> int | None:
    """The number of the backward that this code is called from, as a hook or a recomputed forward is."""
    number: int = torch._C._current_graph_task_id()
    return None if number == -1 else number


def is_running() -> bool:
    return running() is not None
