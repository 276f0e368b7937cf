"""The way into a module of stacked experts. Its class stays, and its stacks are converted together or not at all."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8bridge import records
from fp8bridge.errors import Error
from fp8bridge.functional import grouped
from fp8bridge.layers import transformers_experts
from fp8bridge.parallel import forwards
from fp8bridge.tensor.recipes import TrainingRecipe


class Converted(NamedTuple):
    """Pickled models name this class."""

    scheme: Any
    recipe: TrainingRecipe | None  # None if the weights are stored
    shapes: dict[str, tuple[int, ...]]
    is_simulated: bool = False  # by the backend's own forward, with no recipe of ours


def record(module: nn.Module) -> Converted | None:
    converted: Converted | None = records.of(module).experts
    return converted


def is_uncatchable(module: nn.Module) -> bool:
    """Whoever has replaced a forward will put the old one back, and so drop what we wrap around theirs."""
    return not (record(module) or transformers_experts.is_registered(module)) and forwards.is_replaced(module)


def is_entered(module: nn.Module) -> bool:
    """Whether a module's forward still leads to us. Someone may have given it another config, or its old forward."""
    if transformers_experts.is_registered(module):
        return isinstance(module.config, transformers_experts.ConfigView)
    return forwards.is_replaced(module)


def convert(module: nn.Module, converted: Converted, is_transposed: bool | None, rounding: dict[str, str]) -> None:
    """`is_transposed` is None where that is not known. `rounding` names the child that rounds each stack's input."""
    records.update(module, experts=converted)
    if converted.recipe is not None and converted.recipe.can_gather_fp8 and is_transposed is not None:
        cast: Any = converted.recipe.output.b
        lying = cast._replace(block=cast.block[::-1]) if is_transposed else cast
        # The form in which FSDP may gather them.
        vars(module)["gathered_stacks"] = dict.fromkeys(converted.shapes, lying)
    if converted.is_simulated:
        return
    if transformers_experts.is_registered(module):
        transformers_experts.enter(module, converted.recipe, rounding)
    elif converted.recipe is not None and _intercepted not in forwards.unwrapped(module)[0]:
        forwards.wrap(module, _intercepted)  # a stored weight catches its products by itself


def revert(module: nn.Module) -> None:
    """It leaves the weights as they are."""
    if record(module):
        for name in ("gathered_stacks", "fp8_dither"):
            vars(module).pop(name, None)
        records.update(module, experts=None)
        if transformers_experts.is_registered(module):
            transformers_experts.leave(module)


def _intercepted(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    converted = record(module)
    if converted is None or converted.recipe is None:
        return forward(*args, **kwargs)
    multiply = functools.partial(grouped.training, converted.recipe, dithered=getattr(module, "fp8_dither", None))
    catcher = _GroupedProductMode(multiply, [sorted(shape[1:]) for shape in converted.shapes.values()])
    with catcher:
        out = forward(*args, **kwargs)
    if not catcher.caught:
        raise Error(
            f"{type(module).__name__}.forward ran no grouped_mm or bmm with its experts, so nothing ran in FP8. "
            "Switch the module to its grouped matmul, or pass it in skip=."
        )
    return out


class _GroupedProductMode(TorchFunctionMode):
    """Goes by shape, so that a stack that has been cast or transposed counts, and so does one rank's part of it."""

    def __init__(self, multiply: grouped.Multiply, sizes: list[list[int]]) -> None:
        super().__init__()
        self.multiply, self.sizes, self.caught = multiply, sizes, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        out = grouped.run(self.multiply, self._fits, func, *args, **kwargs) if func in grouped.FUNCTIONS else None
        if out is None:
            return func(*args, **kwargs)
        self.caught = True
        return out

    def _fits(self, weight: Tensor) -> bool:
        return sorted(weight.shape[1:]) in self.sizes
