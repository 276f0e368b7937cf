"""Timing each distinct FP8 layer against its float original, on the model's device and with a real input."""

import collections
import copy
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge._torch.pytree import tree_map_only, tree_tensors
from fp8bridge.diagnostics.pair import Pair, first_of
from fp8bridge.errors import Error
from fp8bridge.layers import offloading
from fp8bridge.parallel import agreement, dtensors, ep, feeding
from fp8bridge.planning import conversion, targets

_ROUNDS, _ROUND_SECONDS = 7, 0.01
# Layers of one form take turns, up to this many bytes of floats. A single one would stay in the cache.
_ROTATED_BYTES = 2**27
Call = tuple[Any, dict[str, Any]]


def check(pair: Pair) -> None:
    model = pair.state.model
    is_split = any(pair.splits.values()) or ep.is_in(model)
    is_rewritten = not all(adapters.load(each.backend).converts_single_layers for each in pair.state.schemes.values())
    if is_split or (is_rewritten and dtensors.mesh_of(model) is not None):
        raise Error(
            "speed=True times whole layers. It cannot under tensor or expert parallelism, or on a mesh with a backend "
            "whose own tool converts the model. Time an unsharded model that has one or two of its blocks."
        )
    if pair.offloaded or offloading.stores(model) or any(each.is_meta for each in model.parameters()):
        raise Error("speed=True needs the weights on their device, and some are offloaded. Time a model that fits.")


def speedups(pair: Pair) -> dict[str, float]:
    """For each layer that the first batch calls, the original's time over its own. All ranks get the same."""
    calls: dict[object, Call] = {}
    members: dict[object, dict[str, None]] = collections.defaultdict(dict)

    def note(name: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        tensors = tree_tensors((args, kwargs))
        weights = [(each.shape, getattr(each, "recipe", ())[:2]) for each in layer.parameters()]
        form = repr((type(layer), pair.state.schemes[name], weights, [(each.shape, each.dtype) for each in tensors]))
        if tensors[0].numel():
            calls.setdefault(form, (args, kwargs))
            members[form][name] = None

    with pair.evaluating():
        pair.run(pair.batches[0], {name: functools.partial(note, name) for name in pair.originals})

    def timed() -> dict[str | None, Any]:
        sums: dict[str | None, Any] = collections.defaultdict(collections.Counter)
        for form, names in members.items():
            ours, floats = _seconds(pair, list(names), calls[form])
            for name in names:
                sums[name].update({"fp8": ours, "float": floats})
        return sums

    total = pair.summed(agreement.together(pair.state.mesh, timed))
    return {name: total[name]["float"] / total[name]["fp8"] for name in pair.originals if total[name]}


@torch.inference_mode(False)
def _seconds(pair: Pair, names: list[str], call: Call) -> tuple[float, float]:
    """Of one call, in FP8 and in float. It runs copies, so that the models get no gradients and no history."""
    model, device = pair.state.model, feeding.device_of(pair.state.model)
    dtype = next(pair.state.modules[names[0]].parameters()).dtype
    size = sum(each.numel() for each in pair.weights_of(names[0])) * dtype.itemsize
    names = names[: max(_ROTATED_BYTES // size, 1)]
    trains = pair.state.schemes[names[0]].mode == "train"
    has_backward = trains or (model.training and any(hasattr(each, "base_layer") for each in model.modules()))
    floats = [copy.deepcopy(pair.originals[name]).to(device, dtype).requires_grad_(trains) for name in names]
    ours = [_copy_of(pair, name, original) for name, original in zip(names, floats, strict=True)]

    def as_input(each: Tensor) -> Tensor:
        return each.detach().clone().requires_grad_(has_backward and each.is_floating_point())

    args, kwargs = tree_map_only(Tensor, as_input, call)
    inputs = [each for each in tree_tensors((args, kwargs)) if each.requires_grad]

    def step(layers: Sequence[nn.Module]) -> None:
        for layer in layers:
            with torch.set_grad_enabled(has_backward):
                out = first_of(layer(*args, **kwargs))
            if out.requires_grad:
                trained = [each for each in layer.parameters() if each.requires_grad]
                torch.autograd.grad(out, [*inputs, *trained], out.detach(), allow_unused=True)

    first, second = _paired(functools.partial(step, ours), functools.partial(step, floats), device)
    return first / len(names), second / len(names)


def _copy_of(pair: Pair, name: str, original: nn.Module) -> nn.Module:
    """What FSDP holds is converted anew, from the original."""
    layer: nn.Module = pair.state.modules[name]
    if not any(map(dtensors.is_sharded, layer.parameters())):
        return copy.deepcopy(layer)
    own, layer = {each.parameter: targets.scheme_of(each) for each in targets.find(layer)}, copy.deepcopy(original)
    with torch.no_grad():
        schemes = {each: scheme for each in targets.find(layer) if (scheme := own.get(each.parameter))}
        conversion.convert(layer, schemes, None, set())
    return layer


def _paired(first: Callable[[], None], second: Callable[[], None], device: torch.device) -> tuple[float, float]:
    """In turns, so that a change in the machine's pace meets both."""

    def seconds(step: Callable[[], None], count: int) -> float:
        _wait_for(device)
        start = time.perf_counter()
        for _ in range(count):
            step()
        _wait_for(device)
        return (time.perf_counter() - start) / count

    seconds(first, 1), seconds(second, 1)  # kernels are chosen and compiled here
    count = max(int(_ROUND_SECONDS / max(seconds(first, 1), seconds(second, 1))), 1)
    ours, theirs = zip(*((seconds(first, count), seconds(second, count)) for _ in range(_ROUNDS)), strict=True)
    return statistics.median(ours), statistics.median(theirs)


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(*([] if device.type == "mps" else [device]))
