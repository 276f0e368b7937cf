"""An FP8 model beside its float reference: running both on a batch, and a layer's original on that layer's input."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import batches
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge._torch.pytree import tree_map_only
from fp8bridge.diagnostics import outputs
from fp8bridge.diagnostics.outputs import Sums, Wanted
from fp8bridge.errors import Error
from fp8bridge.layers import experts, kinds, offloading
from fp8bridge.parallel import agreement, dtensors, feeding
from fp8bridge.planning import targets
from fp8bridge.planning.state import HIDDEN, State


class Pair:
    """The constructor refuses on every rank, or on none."""

    def __init__(self, model: nn.Module, reference: nn.Module, listed: Callable[[], list[Any]]) -> None:
        self.state, self.reference, self.offloaded = State(model), reference, offloading.stores(reference)
        with batches.keeping_random_state():  # a loader draws its seed
            self.batches = agreement.together(self.state.mesh, listed)
        self.originals = agreement.together(self.state.mesh, lambda: _originals(self.state, reference))
        if len(set(agreement.gather_objects(self.state.mesh, len(self.batches)).values())) > 1:
            raise Error("The ranks have different numbers of batches. Give each as many as the others.")
        self.vocabularies, held = outputs.vocabulary_sizes(reference), fsdp.records(self.state.model)
        layouts = {name: targets.tp_layout(self.state.modules[name], "weight", held) for name in self.originals}
        self.splits = {name: dtensors.split_of(each) for name, each in layouts.items()}

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, tensor in self.state.tensors.items():
                if HIDDEN in name:  # these forwards must leave no trace in a history of amaxes
                    stack.callback(tensor.copy_, tensor.clone())
            stack.callback(fsdp.reshard, self.state.model)
            for each in (self.state.model, self.reference):
                stack.enter_context(batches.evaluating(each))
            yield

    def wanted(self, batch: Any) -> Wanted:
        output = _run(self.reference, batch)
        return Wanted(self.reference, batch, output, self.vocabularies)

    def run(self, batch: Any, hooks: Mapping[str, Any]) -> Any:
        """The FP8 model, with a forward hook for some of its layers."""
        with contextlib.ExitStack() as stack:
            for name, hook in hooks.items():
                stack.enter_context(
                    self.state.modules[name].register_forward_hook(hook, prepend=True, with_kwargs=True)
                )
            return _run(self.state.model, batch)

    def is_stack(self, name: str) -> bool:
        return experts.record(self.state.modules[name]) is not None

    def in_float(self, name: str, args: Any, kwargs: Any) -> tuple[Tensor, Tensor]:
        """A layer's whole input, and what its original makes of that. Under tensor parallelism it is a collective."""
        x, *rest = list(args) + list(kwargs.values())
        weight, offloaded = self.weights_of(name)[0], self.offloaded_of(name)
        device = x.device if offloaded else weight.device
        onloaded: dict[str, Tensor] = {key: nn.Parameter(each.to(device), False) for key, each in offloaded.items()}
        call = functools.partial(torch.func.functional_call, self.originals[name], onloaded)

        def moved(each: Tensor) -> Tensor:
            return each.to(device, weight.dtype if each.is_floating_point() else None)

        if self.is_stack(name):
            return x, first_of(call(*tree_map_only(Tensor, moved, (args, kwargs))))
        x = dtensors.whole_activation(x, weight.shape[1], self.splits[name])
        return x, first_of(call((moved(x), *rest)))

    def offloaded_of(self, name: str) -> dict[str, Tensor]:
        """The values of the original's placeholders. Their hook may be on a block around it, which does not run."""
        original = self.originals[name]
        return {
            key: self.offloaded[original, key].read().to(each.dtype)
            for key, each in original.named_parameters(recurse=False)
            if (original, key) in self.offloaded
        }

    def whole_output(self, name: str, out: Any, want: Tensor) -> Tensor:
        if self.is_stack(name):
            return first_of(out)
        return dtensors.whole_activation(first_of(out), want.shape[-1], self.splits[name])

    def weights_of(self, name: str, offloaded: Mapping[str, Tensor] = {}) -> list[Tensor]:
        """The original's, each with a row for each output. A stack has one such matrix for each expert.

        An offloaded one is only a placeholder, unless `offloaded` has its values.
        """
        found = []
        for parameter, kind in kinds.claimed(self.state.modules[name]).items():
            weight = offloaded.get(parameter, getattr(self.originals[name], parameter)).detach()
            if kind.is_stack:
                found.append(weight.mT if getattr(kind, "is_transposed", False) else weight)
            else:
                found.append(kind.as_matrix(weight))
        return found

    def summed(self, sums: Mapping[str | None, Sums]) -> dict[str | None, Sums]:
        """Over the ranks."""
        total: dict[str | None, Sums] = collections.defaultdict(collections.Counter)
        for theirs in agreement.gather_objects(self.state.mesh, dict(sums)).values():
            for key, counts in theirs.items():
                total[key].update(counts)
        return total


def _run(model: nn.Module, batch: Any) -> Any:
    """Every run starts from the caller's random state, so that a model's own noise is not taken for FP8's."""
    with batches.keeping_random_state():
        return batches.run(model, batch, feeding.device_of(model))


def first_of(output: Any) -> Tensor:
    first: Tensor = output[0] if isinstance(output, tuple) else output
    return first


def with_first(output: Any, first: Tensor) -> Any:
    return (first, *output[1:]) if isinstance(output, tuple) else first


def _originals(state: State, reference: nn.Module) -> dict[str, nn.Module]:
    other, found = State(reference), {}
    if not state.schemes:
        raise Error("The first model has no FP8 layer. Pass the prepared model first, and the float one second.")
    if other.schemes or other.mesh is not None:
        raise Error("The reference must be float and unsharded. prepare works in place, so copy the model before it.")
    for name in state.schemes:
        original = other.modules.get(name)
        first = next(iter(kinds.claimed(state.modules[name])), "weight")
        shapes = [
            own_parameters(each or nn.Module()).get(first, torch.empty(0)).shape
            for each in (original, state.modules[name])
        ]
        if original is None or shapes[0] != shapes[1]:
            raise Error(
                f"The reference has no layer {name} of shape {tuple(shapes[1])}. Pass a float copy of the model."
            )
        found[name] = original
    return found
