"""Static input scales for the native backend: each layer's largest input over the user's batches."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from fp8bridge import adapters, batches, ties
from fp8bridge._torch import fsdp
from fp8bridge.errors import Error, listed, warn
from fp8bridge.kernels.scaling import E4M3
from fp8bridge.layers import offloading
from fp8bridge.parallel import agreement, dtensors, feeding
from fp8bridge.planning import inputs, static_scales, targets
from fp8bridge.planning.plan import ConversionPlan
from fp8bridge.planning.targets import Target
from fp8bridge.tensor.native import Fp8Tensor

_EXPERT = re.compile(r"(?<=experts\.)(expert_)?\d+")


def measured(model: nn.Module, plan: ConversionPlan) -> dict[Target, float]:
    """The scales, from the model as it is before the plan. It raises on every rank or on none, and changes nothing."""
    if plan.job.calibration is None and plan.scheme.input_scale is not None:
        return {each: plan.scheme.input_scale for each in plan.convert if each.takes_recipe}
    if plan.job.calibration is None or plan.scheme.backend != adapters.DEFAULT:
        return {}
    chosen = {each.keys[0]: each for each in plan.in_fp8 if each.takes_recipe and _rounds_input(each)}
    amaxes, mesh = feeding.Amaxes(), plan.job.mesh
    agreement.together(mesh, lambda: _check_has_values(model, list(chosen.values())))
    with contextlib.ExitStack() as stack:
        stack.enter_context(_with_dynamic_scales(model))
        stack.callback(fsdp.reshard, model)
        stack.enter_context(batches.evaluating(model))
        stack.enter_context(inputs.watching(model, chosen, amaxes))
        agreement.together(mesh, lambda: feeding.feed(model, "calibration", plan.job.calibration, mesh))
    found = _for_all_experts(amaxes.shared("calibration", mesh), list(chosen))
    for tied in ties.by_identity((key, each.weight) for key, each in chosen.items()).values():
        found |= dict.fromkeys(tied, max(found[key] for key in tied))  # the scale is kept on the weight
    if unreached := {chosen[key].name for key in chosen if not found.get(key)}:
        message = f"calibration did not reach {listed(unreached)}, which gets no static scale from it."
        agreement.together(mesh, lambda: warn(f"{message} Add batches that run it, or pass it in skip=."))
    return {chosen[key]: scale_for(amax) for key, amax in found.items() if amax}


def scale_for(amax: float) -> float:
    """As a file holds it, in fp32."""
    return float(torch.tensor(amax, dtype=torch.float32, device="cpu") / torch.finfo(E4M3).max)


@contextlib.contextmanager
def _with_dynamic_scales(model: nn.Module) -> Iterator[None]:
    """An earlier static scale would clip, and so hide how large the inputs of later layers get."""
    static = {each.place: scale for each in targets.find(model) if (scale := static_scales.scale_of(each.weight))}
    static_scales.set_scales(model, dict.fromkeys(static))
    try:
        yield
    finally:
        static_scales.set_scales(model, static)


def _rounds_input(target: Target) -> bool:
    """A file may have forbidden it."""
    local = dtensors.local_part(target.weight)
    return not isinstance(local, Fp8Tensor) or local.recipe.activation is not None


def _check_has_values(model: nn.Module, chosen: Sequence[Target]) -> None:
    offloaded = offloading.stores(model)
    for target in chosen:
        if target.place in offloaded:
            raise Error(f"{target.name} is offloaded. Calibrate the model before you offload it.")
        if target.weight.is_meta:
            raise Error(f"{target.name} is on the meta device. Load its weights, and then call prepare to calibrate.")


def _for_all_experts(amaxes: dict[str, float], keys: list[str]) -> dict[str, float]:
    """An expert that is a layer of its own, and that no token has reached, gets the largest of the others'."""
    largest: dict[str, float] = {}
    for key, amax in amaxes.items():
        largest[_EXPERT.sub("*", key)] = max(amax, largest.get(_EXPERT.sub("*", key), 0.0))
    return {key: amaxes.get(key) or largest.get(_EXPERT.sub("*", key), 0.0) for key in keys}
