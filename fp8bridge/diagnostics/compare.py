"""`compare`: how much each FP8 layer differs from its float original, given the same input."""

import collections
import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import adapters, batches, kernels
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge._torch.pytree import tree_leaves, tree_map_only
from fp8bridge.adapters.protocol import Scheme
from fp8bridge.diagnostics.layer_errors import Comparison, LayerError, decibels
from fp8bridge.errors import Error
from fp8bridge.kernels.formats import Cast
from fp8bridge.layers import experts, kinds
from fp8bridge.parallel import agreement, dtensors, meshes
from fp8bridge.planning import targets
from fp8bridge.planning.state import HIDDEN, State
from fp8bridge.tensor.recipes import STORAGE, Product, TrainingRecipe
from fp8bridge.tensor.splits import Split

Sums = collections.Counter[str]


def compare(model: nn.Module, reference: nn.Module, batch: Any) -> Comparison:
    """Runs `batch` through both models, in eval mode, and measures each FP8 layer against the same one in `reference`.

    On a sharded model, every rank of the mesh calls it with its own batch, and all get the same result.

    Args:
        reference: the float model, whole, on any device.
        batch: a tensor, a tuple of arguments, or a dict of keyword arguments.
    """
    state = State(model)
    originals = agreement.together(state.mesh, lambda: _originals(state, reference))
    sums: dict[str, Sums] = collections.defaultdict(collections.Counter)
    records, device = fsdp.records(state.model), next(state.model.parameters()).device
    with contextlib.ExitStack() as stack:
        for name, tensor in state.tensors.items():
            if HIDDEN in name:  # this forward must leave no trace in a history of amaxes
                stack.callback(tensor.copy_, tensor.clone())
        stack.callback(fsdp.reshard, state.model)
        for each in (state.model, reference):
            stack.enter_context(batches.evaluating(each))
        want = agreement.together(
            state.mesh, lambda: batches.run(reference, batch, next(reference.parameters()).device)
        )
        for name, original in originals.items():
            layer = state.modules[name]
            split = dtensors.split_of(targets.tp_layout(layer, "weight", records))
            measure = functools.partial(_measure, sums[name], state.schemes[name], original, split)
            if experts.record(layer):
                measure = functools.partial(_measure_experts, sums[name], state.schemes[name], original)
            stack.enter_context(layer.register_forward_hook(measure, prepend=True, with_kwargs=True))
        got = batches.run(state.model, batch, device if state.mesh is None else meshes.device_of(state.mesh))
    outputs = [[each for each in tree_leaves(out) if isinstance(each, Tensor) and each.dim()] for out in (got, want)]
    overall = _energies(dtensors.whole(outputs[0][0]), outputs[1][0]) if all(outputs) else collections.Counter()

    total: dict[str | None, Sums] = collections.defaultdict(collections.Counter)
    for theirs in agreement.gather_objects(state.mesh, {**sums, None: overall}).values():
        for key, counts in theirs.items():
            total[key].update(counts)
    layers = [_summary(name, total[name]) for name in originals if total[name]]
    unused = [name for name in originals if not total[name]]
    return Comparison(sorted(layers, key=lambda layer: layer.snr_db), unused, decibels(total[None]))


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


def _measure(
    sums: Sums, scheme: Scheme, original: Any, split: Split | None, layer: Any, args: Any, kwargs: Any, out: Any
) -> None:
    kind = kinds.of(original) or kinds.LINEAR
    weight = kind.as_matrix(original.weight)
    x, *rest = list(args) + list(kwargs.values())
    x = dtensors.whole_activation(x, weight.shape[1], split)
    out = dtensors.whole_activation(out[0] if isinstance(out, tuple) else out, weight.shape[0], split)
    if not x.numel():
        return
    want = original(x.to(weight.device, weight.dtype if x.is_floating_point() else None), *rest)
    sums.update(_energies(out, want[0] if isinstance(want, tuple) else want))
    casts = _casts(scheme, getattr(layer, "fp8_recipe", None))
    if scheme.mode == "inference" and not kind.is_linear:
        casts = casts._replace(a=None)
    limits = adapters.describe(layer).amaxes
    for role, values, cast in zip(
        ("input", "weight"), (x.flatten(0, -2) if x.dim() > 1 else x[None], weight), (casts.a, casts.b), strict=True
    ):
        if cast is not None:
            sums.update({f"{role} {key}": count for key, count in _losses(values, cast, limits.get(role)).items()})


def _measure_experts(sums: Sums, scheme: Scheme, original: Any, layer: Any, args: Any, kwargs: Any, out: Any) -> None:
    """Of the whole module. Its input stands for those of all its products, which lie inside its forward."""
    weight = next(original.parameters())

    def moved(each: Tensor) -> Tensor:
        return each.to(weight.device, weight.dtype if each.is_floating_point() else None)

    if not out.numel():
        return
    args, kwargs = tree_map_only(Tensor, moved, (args, kwargs))
    sums.update(_energies(out, original(*args, **kwargs)))
    casts = _casts(scheme, getattr(experts.record(layer), "recipe", None))
    operands = [("input", [*args, *kwargs.values()][0].flatten(0, -2), casts.a)]
    for name, kind in kinds.claimed(layer).items():
        stack = getattr(original, name)
        operands += [
            ("weight", each, casts.b) for each in (stack.mT if getattr(kind, "is_transposed", False) else stack)
        ]
    for role, values, cast in operands:
        if cast is not None:
            sums.update({f"{role} {key}": count for key, count in _losses(values, cast, None).items()})


def _casts(scheme: Scheme, training: TrainingRecipe | None) -> Product:
    stored = STORAGE.get(scheme.recipe, STORAGE["tensorwise"])
    return Product(stored.activation, stored.weight) if training is None else training.output


def _energies(got: Tensor, want: Tensor) -> Sums:
    want = want.to(got.device).float()
    return collections.Counter({"signal": float(want.square().sum()), "noise": float((got - want).square().sum())})


def _losses(values: Tensor, cast: Cast, limit: Tensor | None) -> dict[str, int]:
    if limit is None:
        codes, saturated = kernels.quantize(values, cast).codes, 0
    else:
        limit = limit.to(values.device, torch.float32).reshape(-1, 1)
        codes = kernels.encode(values, limit, cast._replace(block=(int(len(limit) > 1), 0))).codes
        saturated = int((values.abs() > limit).sum())
    flushed = int(((codes.view(torch.uint8) & 0x7F == 0) & (values != 0)).sum())
    return {"values": values.numel(), "saturated": saturated, "flushed": flushed}


def _summary(name: str, sums: Sums) -> LayerError:
    shares = (
        sums[f"{role} {key}"] / max(sums[f"{role} values"], 1)
        for role in ("input", "weight")
        for key in ("saturated", "flushed")
    )
    return LayerError(name, decibels(sums), *shares)
