"""Watching what each weight multiplies while a model runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fp8bridge import records, ties
from fp8bridge._torch import fsdp
from fp8bridge._torch.dispatch import ObservingOps
from fp8bridge._torch.pytree import tree_tensors
from fp8bridge.functional import grouped, stored
from fp8bridge.layers import transformers_experts
from fp8bridge.parallel import feeding
from fp8bridge.planning.targets import Target

_WITH_BIAS_FIRST = (torch.addmm, Tensor.addmm, torch.ops.aten.addmm.default)
# Those that round their input, if the weight is FP8.
_PRODUCTS = {*stored.PRODUCTS, *grouped.FUNCTIONS, *_WITH_BIAS_FIRST, torch.ops.aten.mm.default} - {torch.einsum}


@contextlib.contextmanager
def watching(model: nn.Module, chosen: Mapping[str, Target], amaxes: feeding.Amaxes) -> Iterator[None]:
    """Meanwhile `amaxes` gets their inputs, under the same keys."""
    with contextlib.ExitStack() as stack:
        for own in ties.by_identity((each, each.module) for each in chosen.values()).values():
            stacks = {each.parameter: each.shape for each in own if each.is_stack}
            stack.enter_context(_observing(own[0].module, stacks, functools.partial(_note, amaxes, own[0].paths[0])))
        products = _DirectProducts({key: each for key, each in chosen.items() if not each.is_stack}, amaxes)
        products.find_weights()
        for unit in filter(fsdp.is_wrapped, model.modules()):  # FSDP gathers each weight as another object
            stack.enter_context(unit.register_forward_pre_hook(products.find_weights))
        with products:
            yield


def _note(amaxes: feeding.Amaxes, path: str, parameter: str, x: Tensor) -> None:
    amaxes.note(f"{path}.{parameter}".lstrip("."), x)


@contextlib.contextmanager
def _observing(
    module: nn.Module, stacks: Mapping[str, Sequence[int]], observe: Callable[[str, Tensor], None]
) -> Iterator[None]:
    """`observe` gets the name of each of the module's weights, and what that multiplies."""

    def note_input(module: nn.Module, args: Any, kwargs: Any) -> None:
        observe("weight", tree_tensors((args, kwargs))[0])

    def watch_products(*unused: object) -> None:
        running.enter_context(_Products(stacks, observe))

    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as running:
        if records.of(module).linear_weights:  # it may norm its input first
            records.update(module, is_watched=True)
            hooks.callback(records.update, module, is_watched=False)
        elif not stacks:
            hooks.enter_context(module.register_forward_pre_hook(note_input, with_kwargs=True))
        elif transformers_experts.is_registered(module):
            hooks.enter_context(transformers_experts.observing(module, observe))
        else:
            hooks.enter_context(module.register_forward_pre_hook(watch_products))
            hooks.enter_context(module.register_forward_hook(lambda *_: running.close(), always_call=True))
        yield


class _DirectProducts(TorchFunctionMode):
    """Those with a layer's weight outside its forward, as in a head that is `x @ weight`. They get its scale too.

    So do those with a view or a copy, such as `weight.to(dtype)` or the `cat` of several, which stays FP8.
    """

    def __init__(self, layers: Mapping[str, Target], amaxes: feeding.Amaxes) -> None:
        super().__init__()
        self.layers, self.amaxes = layers, amaxes
        self.keys = WeakIdKeyDictionary()  # for a tensor, those of the weights that it was made from

    def find_weights(self, *unused: object) -> None:
        for key, layer in self.layers.items():
            self.keys.setdefault(layer.weight, set()).add(key)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        may_multiply_inside = func not in _PRODUCTS and any(each in self.keys for each in tree_tensors((args, kwargs)))
        with ObservingOps(self._observe) if may_multiply_inside else contextlib.nullcontext():
            out = func(*args, **kwargs or {})
        self._observe(func, args, kwargs, out)
        return out

    def _observe(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        operands = tree_tensors((args, kwargs))
        if func in _PRODUCTS:
            factors = operands[1:3] if func in _WITH_BIAS_FIRST else operands[:2]
            for key in self.keys.get(factors[-1], ()):
                self.amaxes.note(key, factors[0])
        elif keys := {key for source in operands for key in self.keys.get(source, ())}:
            is_unary = len(operands) == len(tree_tensors(args[:1]))  # as views, copies and `cat` are, and no lookup is
            if is_unary:
                for result in tree_tensors(out):
                    self.keys.setdefault(result, set()).update(keys)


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
