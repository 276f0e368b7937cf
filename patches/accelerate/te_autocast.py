"""With FSDP2, Accelerate converts a model for Transformer Engine and never enters its autocast."""

from typing import Any

from torch import nn

from fp8bridge._torch.modules import COMPILED
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from accelerate import Accelerator

    return hasattr(Accelerator, "_prepare_fsdp2")


def _edits() -> list[Edit]:
    from accelerate import Accelerator
    from accelerate.utils import apply_fp8_autowrap

    upstream = Accelerator._prepare_fsdp2

    def prepare_fsdp2(accelerator: Any, *args: Any) -> Any:
        result = upstream(accelerator, *args)
        for model in result if accelerator.fp8_backend == "TE" else ():
            if isinstance(model, nn.Module):
                inner = getattr(model, COMPILED, model)
                apply_fp8_autowrap(
                    inner, accelerator.te_recipe_handler or getattr(accelerator, "fp8_recipe_handler", None)
                )
        return result

    return [Edit(Accelerator, "_prepare_fsdp2", prepare_fsdp2)]


PATCH = Patch(
    name="accelerate-te-autocast",
    module="accelerate",
    errors=["No error: with FSDP2, Transformer Engine's layers train without FP8"],
    has_defect=_has_defect,
    edits=_edits,
)
