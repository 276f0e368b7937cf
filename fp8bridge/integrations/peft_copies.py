"""PEFT trains a copy of each module in `modules_to_save`. The copy of a stored layer would be frozen in FP8."""

import functools
from typing import Any

from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import conversion, targets
from fp8bridge.planning.selection import Skip
from fp8bridge.tensor.wrappers import is_fp8


def _edits() -> list[Edit]:
    from peft.utils.other import ModulesToSaveWrapper

    upstream = ModulesToSaveWrapper.update

    @functools.wraps(upstream)
    def update(wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        upstream(wrapper, adapter_name, *args, **kwargs)
        copy = wrapper.modules_to_save[adapter_name]
        if any(is_fp8(dtensors.local_part(each)) for each in copy.parameters()):
            conversion.dequantize(copy)
            for target in targets.find(copy):
                targets.mark(target, Skip.TRAINED_COPY)
                target.weight.requires_grad_(adapter_name in wrapper.active_adapters)

    return [Edit(ModulesToSaveWrapper, "update", update)]


PATCH = Patch(
    name="peft-modules-to-save",
    module="peft",
    errors=["No error: a stored layer in modules_to_save does not train"],
    edits=_edits,
)
