"""`merge_and_unload` returns the model inside PEFT's wrapper, which cannot run if FSDP2 has the wrapper as its root."""

import functools
from typing import Any

from fp8bridge import records
from fp8bridge._torch import fsdp
from fp8bridge.patches.ledger import Edit, Patch


def _edits() -> list[Edit]:
    from peft import PeftModel

    upstream = PeftModel.__getattr__

    def get(wrapper: Any, name: str) -> Any:
        """The wrapper gets these methods from its tuner, which does not know of the wrapper."""
        found = upstream(wrapper, name)
        is_unloading = name in ("merge_and_unload", "unload") and fsdp.is_wrapped(wrapper)
        return functools.partial(_unload, wrapper, found) if is_unloading else found

    return [Edit(PeftModel, "__getattr__", get)]


def _unload(wrapper: Any, unload: Any, /, *args: Any, **kwargs: Any) -> Any:
    fsdp.reshard(wrapper)
    model = unload(*args, **kwargs)
    if not fsdp.is_wrapped(model):
        fsdp.hand_over(wrapper, model)
        records.update(model, fsdp_options=records.of(wrapper).fsdp_options, stage=records.of(wrapper).stage)
    return model


PATCH = Patch(
    name="peft-sharded-unload",
    module="peft",
    errors=["aten.embedding.default… got mixed torch.Tensor and DTensor"],
    edits=_edits,
)
