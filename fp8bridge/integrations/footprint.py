"""`get_memory_footprint` counts a stored weight as the floats that it poses as."""

import functools
import importlib
from typing import Any

from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8, unpack


def _edits(owner: Any) -> list[Edit]:
    upstream = owner.get_memory_footprint

    @functools.wraps(upstream)
    def footprint(model: Any, *args: Any, **kwargs: Any) -> int:
        total: int = upstream(model, *args, **kwargs)
        for each in model.parameters():
            if is_fp8(local := dtensors.local_part(each)):  # like upstream, it counts a sharded weight whole
                scales = unpack(local).scale.nbytes * each.numel() // max(local.numel(), 1)
                total += each.numel() + scales - each.numel() * each.element_size()
        return total

    return [Edit(owner, "get_memory_footprint", footprint)]


TRANSFORMERS = Patch(
    name="transformers-footprint",
    module="transformers.modeling_utils",
    errors=["No error: get_memory_footprint() does not fall when weights are stored in FP8"],
    edits=lambda: _edits(importlib.import_module("transformers.modeling_utils").PreTrainedModel),
)
DIFFUSERS = Patch(
    name="diffusers-footprint",
    module="diffusers.models.modeling_utils",
    errors=TRANSFORMERS.errors,
    edits=lambda: _edits(importlib.import_module("diffusers.models.modeling_utils").ModelMixin),
)
