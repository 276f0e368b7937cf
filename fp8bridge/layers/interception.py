"""Catching the multiplication inside a forward that is not ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fp8bridge._torch.dispatch import LINEAR, innermost_function_mode
from fp8bridge._torch.pytree import tree_leaves
from fp8bridge.functional.stored import MATMULS
from fp8bridge.layers import calls
from fp8bridge.parallel import dtensors, sharded


def run(layer: Any, multiply: sharded.Multiply, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    catcher = _LinearMode(
        layer.weight,
        multiply,
        [p for name, child in layer.named_children() if name != "parametrizations" for p in child.parameters()],
    )
    with catcher:
        out = forward(*args, **kwargs)
    calls.note(layer, in_fp8=catcher.caught)
    return out


def is_catching() -> bool:
    return isinstance(innermost_function_mode(), _LinearMode)


class _LinearMode(TorchFunctionMode):
    """Goes by shape, so that a masked, scaled or cast weight counts. What is made from a child's weight does not."""

    def __init__(self, weight: Tensor, multiply: sharded.Multiply, foreign: list[Tensor]) -> None:
        super().__init__()
        self.multiply, self.caught, self.weight = multiply, False, weight
        self.foreign = [each for each in foreign if each is not weight and each.numel() == weight.numel()]
        # Taken now: without grad, transformers 5 goes on to hand the forward plain local shards.
        self.sizes, self.split = sorted(dtensors.local_part(weight).shape), dtensors.split_of(weight)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.foreign and (sources := [each for each in tree_leaves((args, kwargs)) if self._is_foreign(each)]):
            out = func(*args, **kwargs)
            is_product = func in (LINEAR, torch.addmm, *MATMULS)
            is_made_from = isinstance(out, Tensor) and out.numel() == sources[0].numel() and not is_product
            if is_made_from and not any(each is self.weight for each in args):
                self.foreign.append(out)
            return out
        if func is LINEAR:
            x, weight, bias = _linear_arguments(*args, **kwargs)
        elif func in MATMULS and len(args) == 2 and not kwargs and args[1].dim() == 2:
            x, weight, bias = args[0], args[1].t(), None
        elif func is torch.addmm and len(args) == 3 and not kwargs and args[0].dim() == 1:
            x, weight, bias = args[1], args[2].t(), args[0]
        else:
            return func(*args, **kwargs)
        if sorted(dtensors.local_part(weight).shape) != self.sizes:
            return func(*args, **kwargs)
        self.caught = True
        if dtensors.is_sharded(weight):
            return sharded.linear(self.multiply, x, weight, bias)
        return self.multiply(x, weight, bias, self.split)

    def _is_foreign(self, value: object) -> bool:
        return any(value is each for each in self.foreign)


def _linear_arguments(
    input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return input, weight, bias
