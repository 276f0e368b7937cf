"""Running a model on one of the user's batches."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge._torch.pytree import tree_map_only


def copied(batch: Any, device: torch.device | str | None = None) -> Any:
    given = dict(batch) if isinstance(batch, Mapping) else batch
    return tree_map_only(Tensor, lambda each: each.to(device or each.device, copy=True), given)


def run(model: nn.Module, batch: Any, device: torch.device | str) -> Any:
    """A dict gives keyword arguments, a tuple or list positional ones, and anything else is the one argument."""
    inputs = copied(batch, device)  # a forward may write to them
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs if isinstance(inputs, (tuple, list)) else [inputs])


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In eval mode and uncompiled. Afterwards each module has its own mode again."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), _uncompiled():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """A graph that has been compiled does not notice the hooks that we measure with."""
    with contextlib.ExitStack() as stack:
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        else:  # torch 2.5 can only forget its graphs
            torch.compiler.reset()
            stack.callback(torch.compiler.reset)
        yield
