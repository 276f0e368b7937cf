"""A hidden `te.Linear` without weights of its own, which is lent a layer's local shard for each call."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge._torch import autograd
from fp8bridge._torch.dtensor import arrived
from fp8bridge._torch.modules import own_parameters
from fp8bridge.adapters.te import package
from fp8bridge.functional.activations import with_padding
from fp8bridge.kernels.scaling import ALIGNMENT

_updated_by: list[int | None] = [None]
_REMEMBERED = 256  # forwards that may wait for their backward, as a pipeline's microbatches do
_HISTORY = [(side, name) for side in ("scaling_fwd", "scaling_bwd") for name in ("scale", "amax_history")]


@dataclass
class Pass:
    first_node: int  # autograd numbers its nodes in the order of their making
    updates_gradient_history: bool = False


class _Now(threading.local):
    running: Pass | None = None


_now = _Now()


@contextlib.contextmanager
def begin(recipe: Any, group: Any, is_root: bool) -> Iterator[Pass]:
    """Leaving the outermost autocast advances the history of delayed scaling, so only the outermost caller enters."""
    with contextlib.ExitStack() as stack:
        if not package.is_in_autocast():
            stack.enter_context(package.autocast(True, recipe, group))
        if _now.running is None:
            # A reentrant checkpoint makes its node first, and then runs the forward without grad.
            first_node = autograd.next_node_number() - (not torch.is_grad_enabled())
            _now.running = Pass(first_node if is_root else -1)
            stack.callback(setattr, _now, "running", None)
        # Transformer Engine gives this duty to its first layer, which a reentrant checkpoint runs without a graph.
        _now.running.updates_gradient_history |= package.state().is_first_fp8_module()
        yield _now.running


@contextlib.contextmanager
def replay(enabled: bool, recipe: Any, group: Any) -> Iterator[None]:
    """An autocast that advances no history: the outer one is off, and the inner one is not outermost."""
    with package.autocast(False, recipe, group), package.autocast(enabled, recipe, group):
        package.state().is_first_fp8_module()
        yield


def update_after_backward(*unused: object) -> None:
    if _updated_by[0] != autograd.current_backward():
        _updated_by[0] = autograd.current_backward()
        autograd.after_backward(lambda: package.state().reduce_and_update_fp8_tensors(forward=False))


def updating_after_backward(out: Any) -> Any:
    """Has the backward through a layer's output lead to one update of the gradient scales, at its end."""
    if (product := out[0] if isinstance(out, tuple) else out).requires_grad:
        product.register_hook(update_after_backward)
    return out


def is_running() -> bool:
    return _now.running is not None


def enlist(module: Any, gemms: int) -> None:
    """Enters a module among those whose amaxes are reduced, which must be the same on all ranks."""
    with torch.inference_mode(False):  # its tensors outlive a validation pass
        module.init_fp8_metadata(gemms)
        package.state().add_fp8_tensors_to_global_buffer(module.fp8_meta)


def _forward_state(module: Any) -> Any:
    return module.fp8_meta["scaling_fwd"]


class _Call(NamedTuple):
    during: Pass
    autocast: tuple[bool, Any, Any]
    scale: Tensor | None  # of delayed scaling, as it was then


class LinearRunner:
    def __init__(self) -> None:
        self.linear = package.module().Linear(ALIGNMENT, ALIGNMENT, bias=False, device="meta")
        self.calls: collections.deque[_Call] = collections.deque(maxlen=_REMEMBERED)

    def multiply(self, x: Tensor, weight: Tensor, recipe: Any, group: Any) -> Tensor:
        out: Tensor = self.call(self.linear, lambda: self._run(x, weight), recipe, group)
        return out

    def call(self, module: Any, forward: Callable[[], Any], recipe: Any, group: Any, gemms: int = 1) -> Any:
        """Runs a module's forward in the autocast, or when it is recomputed, with the scales of its first run."""
        if autograd.in_backward() and self.calls:
            return self._recompute(module, forward)
        with begin(recipe, group, is_root=False) as during:
            state = package.state()
            autocast = (state.is_fp8_enabled(), state.get_fp8_recipe(), state.get_fp8_group())
            is_delayed = autocast[0] and autocast[1].delayed()
            if is_delayed:
                enlist(module, gemms)
            self.calls.append(_Call(during, autocast, _forward_state(module).scale.clone() if is_delayed else None))
            out = forward()
        return updating_after_backward(out) if is_delayed and during.updates_gradient_history else out

    def enlist(self) -> None:
        enlist(self.linear, 1)

    def history(self, recipe: Any, group: Any) -> dict[str, Tensor]:
        """The tensors of delayed scaling themselves, to be read or written."""
        if not self.linear.fp8_meta_tensors_initialized:
            with torch.inference_mode(False), replay(True, recipe, group):
                self.linear.init_fp8_metadata()
        return {f"{side}.{name}": getattr(self.linear.fp8_meta[side], name) for side, name in _HISTORY}

    def _recompute(self, module: Any, forward: Callable[[], Any]) -> Any:
        number = autograd.running_node_number()
        call = next((each for each in reversed(self.calls) if each.during.first_node <= number), self.calls[-1])
        if call.scale is not None and call.during.updates_gradient_history:
            update_after_backward()
        with replay(*call.autocast), contextlib.ExitStack() as stack:
            if call.scale is not None:
                for tensor in (_forward_state(module).scale, _forward_state(module).amax_history):
                    stack.callback(tensor.copy_, tensor.clone())
                _forward_state(module).scale.copy_(call.scale)
            return forward()

    def _run(self, x: Tensor, weight: Tensor) -> Tensor:
        return with_padding(self._with_lent_weight, _Plain.apply(x), weight, package.alignment())  # type: ignore[no-untyped-call]

    def _with_lent_weight(self, x: Tensor, weight: Tensor) -> Tensor:
        linear = self.linear
        own, own_parameters(linear)["weight"] = own_parameters(linear)["weight"], weight.contiguous()
        vars(linear).update(out_features=weight.shape[0], in_features=weight.shape[1])
        try:
            out: Tensor = _Plain.apply(linear(x.contiguous()))  # type: ignore[no-untyped-call]
        finally:
            own_parameters(linear)["weight"] = own
        return out


class _Plain(torch.autograd.Function):
    """The kernels read by address, so the result of a collective must have arrived, in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        return arrived(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return arrived(grad)
