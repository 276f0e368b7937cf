"""Unmerging an adapter subtracts it again, which does not bring back the FP8 weight that merging has rounded."""

import functools
import warnings
from typing import Any

import torch

from fp8bridge.errors import Fp8Warning
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8

_BEFORE = "_fp8bridge_before_merge"  # on PEFT's layer, so that unloading the adapter frees it


def _edits() -> list[Edit]:
    from peft.tuners.lora import Linear

    upstream_merge, upstream_unmerge = Linear.merge, Linear.unmerge

    @functools.wraps(upstream_merge)
    def merge(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_fp8(weight := dtensors.local_part(layer.get_base_layer().weight)) and not (
            layer.merged or weight.is_meta
        ):
            vars(layer)[_BEFORE] = weight.detach().cpu().clone()
        return upstream_merge(layer, *args, **kwargs)

    @functools.wraps(upstream_unmerge)
    def unmerge(layer: Any) -> Any:
        if (before := vars(layer).pop(_BEFORE, None)) is None or not layer.merged:
            return upstream_unmerge(layer)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore", Fp8Warning)  # about a rounding that is overwritten next
            upstream_unmerge(layer)
            weight = dtensors.local_part(layer.get_base_layer().weight).detach()
            weight.copy_(before.to(weight.device))

    return [Edit(Linear, "merge", merge), Edit(Linear, "unmerge", unmerge)]


PATCH = Patch(
    name="peft-unmerge",
    module="peft",
    errors=["No error: after unfuse_lora or unmerge_adapter, the FP8 base is not what it was"],
    report_url=None,
    has_defect=lambda: True,  # it takes the weight for exact
    edits=_edits,
)
