"""Finding each quantizer's amax, over the ranks of one mesh."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from modelopt.torch import quantization as mtq
from modelopt.torch.quantization import model_calib
from torch import Tensor, nn

from fp8bridge import batches
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_children, own_parameters
from fp8bridge.adapters.modelopt import masks, quantizers
from fp8bridge.errors import Error
from fp8bridge.parallel import agreement, attention_masks, dtensors, feeding


def run(model: nn.Module, calibration: Any, algorithm: Any, mesh: Any) -> None:
    """Raises on every rank of the mesh, or on none."""
    fixed = {name: each for name, each in quantizers.enabled(model) if not each._dynamic}
    measured = {each: name for name, each in fixed.items() if "weight_quantizer" not in name}
    seen, spoiled, given = set(), [], {}

    def inspect(quantizer: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        seen.add(quantizer)
        given[quantizer], values = inputs[0], attention_masks.cleared(inputs[0])
        if dtensors.local_part(values).isfinite().all():
            return values
        spoiled.append(measured[quantizer])
        return torch.zeros_like(inputs[0])  # to raise now would leave other ranks waiting inside a sharded forward

    def restore(quantizer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
        """One that only measures hands its input on, and the model must get that with its padding."""
        original = given.pop(quantizer)
        return original if output is inputs[0] and not spoiled else None

    def checked(model: nn.Module) -> None:
        with contextlib.ExitStack() as hooks:
            for quantizer in measured:
                hooks.enter_context(quantizer.register_forward_pre_hook(inspect))
                hooks.enter_context(quantizer.register_forward_hook(restore))
            feeding.feed(model, "calibration", calibration, mesh)
        if spoiled:
            raise Error(f"calibration gives NaN or inf at {spoiled[0]}. Take the batches that cause it out.")
        if measured and not seen:
            raise Error("calibration is empty: it ran no quantized layer. Pass at least one batch to every rank.")

    try:
        with batches.evaluating(model):
            if algorithm == "max":
                _by_maximum(model, lambda: agreement.together(mesh, lambda: checked(model)))
                _share(fixed, mesh)
            else:
                mtq.calibrate(model, algorithm, checked)
    finally:
        fsdp.reshard(model)


def _by_maximum(model: nn.Module, feed: Callable[[], None]) -> None:
    """ModelOpt's own would measure a shard for a weight, and merge the result over the whole world."""
    model_calib.enable_stats_collection(model)
    weights = {each for name, each in quantizers.enabled(model) if name.rpartition(".")[2] == "weight_quantizer"}
    for module in model.modules():
        quantizer: Any = own_children(module).get("weight_quantizer")
        if quantizer in weights and "weight" in own_parameters(module):
            weight, mask = dtensors.whole(own_parameters(module)["weight"]), masks.of(module)
            quantizer(weight if mask is None else weight * dtensors.whole(mask))
            quantizer.disable_calib()
    feed()
    model_calib.finish_stats_collection(model)


def _share(fixed: dict[str, Any], mesh: Any) -> None:
    """By name, because an expert that one rank never used has no amax there."""
    if mesh is None:
        return
    found = {name: each._amax for name, each in fixed.items() if hasattr(each, "_amax")}
    everyones = agreement.gather_objects(mesh, {name: amax.cpu() for name, amax in found.items()}).values()
    device = next((amax.device for amax in found.values()), None)
    for name, quantizer in fixed.items():
        if theirs := [amaxes[name] for amaxes in everyones if name in amaxes]:
            quantizer.amax = torch.stack(theirs).amax(0).to(device)
