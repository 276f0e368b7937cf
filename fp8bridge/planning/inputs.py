"""Watching what each weight multiplies while a model runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8bridge import ties
from fp8bridge._torch import autograd
from fp8bridge._torch.pytree import tree_leaves
from fp8bridge.functional import grouped, stored
from fp8bridge.layers import transformers_experts
from fp8bridge.parallel import feeding
from fp8bridge.planning.targets import Target


@contextlib.contextmanager
def watching(chosen: Mapping[str, Target], amaxes: feeding.Amaxes) -> Iterator[None]:
    """Meanwhile `amaxes` gets their inputs, under the same keys."""
    with contextlib.ExitStack() as stack:
        for own in ties.by_identity((each, each.module) for each in chosen.values()).values():
            stacks = {each.parameter: each.shape for each in own if each.is_stack}
            stack.enter_context(_observing(own[0].module, stacks, functools.partial(_note, amaxes, own[0].paths[0])))
        products = stack.enter_context(_DirectProducts(amaxes))
        for key in (key for key, each in chosen.items() if not each.is_stack):
            watch = functools.partial(products.watch, key, chosen[key])
            watch()
            stack.enter_context(chosen[key].module.register_forward_pre_hook(watch))  # FSDP gathers another object
        yield


def _note(amaxes: feeding.Amaxes, path: str, parameter: str, x: Tensor) -> None:
    amaxes.note(f"{path}.{parameter}".lstrip("."), x)


@contextlib.contextmanager
def _observing(
    module: nn.Module, stacks: Mapping[str, Sequence[int]], observe: Callable[[str, Tensor], None]
) -> Iterator[None]:
    """`observe` gets the name of each of the module's weights, and what that multiplies."""

    def note_input(module: nn.Module, args: Any, kwargs: Any) -> None:
        observe("weight", next(each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)))

    def watch_products(*unused: object) -> None:
        running.enter_context(_Products(stacks, observe))

    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as running:
        if not stacks:
            hooks.enter_context(module.register_forward_pre_hook(note_input, with_kwargs=True))
        elif transformers_experts.is_registered(module):
            hooks.enter_context(transformers_experts.observing(module, observe))
        else:
            hooks.enter_context(module.register_forward_pre_hook(watch_products))
            hooks.enter_context(module.register_forward_hook(lambda *_: running.close(), always_call=True))
        yield


class _DirectProducts(TorchFunctionMode):
    """Those with a layer's weight outside its forward, as in a head that is `x @ weight`. They get its scale too."""

    def __init__(self, amaxes: feeding.Amaxes) -> None:
        super().__init__()
        self.amaxes = amaxes
        self.keys: dict[Tensor, str] = {}

    def watch(self, key: str, layer: Target, *unused: object) -> None:
        self.keys[layer.weight] = key

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in stored.PRODUCTS and func is not torch.einsum:
            operands = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, Tensor)]
            factors = operands[1:3] if func in (torch.addmm, Tensor.addmm) else operands[:2]
            if key := self.keys.get(autograd.view_base(factors[-1])):
                self.amaxes.note(key, factors[0])
        return func(*args, **kwargs or {})


class _Products(TorchFunctionMode):
    """Of experts with a forward of their own. It goes by shape, so stacks of one shape share their largest input."""

    def __init__(self, stacks: Mapping[str, Sequence[int]], observe: Callable[[str, Tensor], None]) -> None:
        super().__init__()
        self.stacks, self.observe = stacks, observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in grouped.FUNCTIONS:
            grouped.run(self._note, lambda weight: True, func, *args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _note(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        for name, shape in self.stacks.items():
            if sorted(shape[1:]) == sorted(weight.shape[1:]):
                self.observe(name, x[: int(ends[-1])])  # the rows past the last expert's are uninitialised
        return x
