"""PEFT gives an adapter the dtype and device of its base's weight, also where that rests in float8 or is offloaded."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp8bridge._torch.modules import own_parameters
from fp8bridge.layers.offloading import accelerate_hooks
from fp8bridge.patches.ledger import Edit, Patch


def _compute_dtype(layer: Any) -> torch.dtype | None:
    """Of a layer whose weight rests in float8: by diffusers' layerwise casting, or by `mtq.compress`."""
    weight = own_parameters(layer).get("weight")
    if weight is None or weight.element_size() > 1 or not weight.is_floating_point():
        return None
    casting = getattr(vars(layer).get("_diffusers_hook"), "hooks", {}).get("layerwise_casting")
    dtype: torch.dtype | None = casting.compute_dtype if casting else getattr(weight, "metadata", {}).get("dtype")
    return dtype


def _execution_device(layer: Any) -> torch.device | None:
    """Of a layer that Accelerate has offloaded, whose weight is on the meta device between calls."""
    found = (each.execution_device for each in accelerate_hooks(layer))
    return next((torch.device(each) for each in found if each is not None), None)


@contextlib.contextmanager
def _as_it_runs(layer: Any) -> Iterator[None]:
    """Meanwhile the base of an adapted layer has a weight of the dtype and device that it computes with."""
    base = layer.get_base_layer() if hasattr(layer, "get_base_layer") else nn.Module()
    table, dtype, device = own_parameters(base), _compute_dtype(base), _execution_device(base)
    if (weight := table.get("weight")) is None or (dtype, device) == (None, None):
        yield
        return
    stand_in = torch.empty(0, dtype=dtype or weight.dtype, device=device or weight.device)
    dict.__setitem__(table, "weight", stand_in)  # past ModelOpt's setter
    try:
        yield
    finally:
        dict.__setitem__(table, "weight", weight)


def _edits() -> list[Edit]:
    from peft import LoraModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    upstream_move, upstream_replace = BaseTunerLayer._move_adapter_to_device_of_base_layer, LoraModel._replace_module

    def move(layer: Any, *args: Any, **kwargs: Any) -> Any:
        with _as_it_runs(layer):
            return upstream_move(layer, *args, **kwargs)

    def replace(tuner: Any, parent: Any, child_name: str, new_module: Any, child: Any) -> Any:
        with _as_it_runs(new_module):
            return upstream_replace(tuner, parent, child_name, new_module, child)

    return [
        Edit(BaseTunerLayer, "_move_adapter_to_device_of_base_layer", move),
        Edit(LoraModel, "_replace_module", replace),
    ]


PATCH = Patch(
    name="peft-adapter-dtype",
    module="peft",
    errors=["not implemented for 'Float8_e4m3fn'", "No error: an adapter on an offloaded layer loses its values"],
    edits=_edits,
)
