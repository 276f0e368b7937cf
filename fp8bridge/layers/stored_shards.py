"""A stored weight catches `F.linear` by itself, but not from inside a DTensor. There its layer has to."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8bridge.functional import stored
from fp8bridge.layers import interception, kinds
from fp8bridge.parallel import forwards
from fp8bridge.tensor.splits import Split


def reroute(module: nn.Module) -> None:
    if kinds.LINEAR.parameters(module) and _forward not in forwards.unwrapped(module)[0]:
        forwards.wrap(module, _forward)


def _forward(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return interception.run(module, _multiply, forward, args, kwargs)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None) -> Tensor:
    return stored.linear(x, weight, bias, split=split)
