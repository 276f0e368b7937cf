"""Running a model on one of the user's batches."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8bridge._torch.pytree import tree_map


def copied(batch: Any, device: torch.device | str | None = None) -> Any:
    """Copies the tensors of a batch, and the objects in it, such as a KV cache or a generator."""

    def copy_of(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device or value.device, copy=True)
        with _CopyingValues():
            return value if callable(value) else copy.deepcopy(value)

    return tree_map(copy_of, dict(batch) if isinstance(batch, Mapping) else batch)


class _CopyingValues(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that a forward with gradients has made."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Puts back the state of torch's generators, and of Python's and NumPy's."""
    with contextlib.ExitStack() as stack:
        cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(cards))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


def run(model: nn.Module, batch: Any, device: torch.device | str) -> Any:
    """A dict gives keyword arguments, a tuple or list positional ones, and anything else is the one argument."""
    inputs = copied(batch, device)  # a forward may write to them
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs if isinstance(inputs, (tuple, list)) else [inputs])


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In eval mode and uncompiled. Afterwards each module has its own mode again, and the random state is as it was."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), _uncompiled(), keeping_random_state():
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
