"""When FSDP1 takes a weight off its module, ModelOpt forgets to mask or quantize that weight from then on."""

import sys
from typing import Any

from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.opt.dynamic import DynamicModule

    return "pop_da" in DynamicModule.__delattr__.__code__.co_names


def _edits() -> list[Edit]:
    from modelopt.torch.opt import dynamic

    upstream = dynamic.DynamicModule.__delattr__

    def delete(module: Any, name: str) -> None:
        manager = module._get_dm_attribute_manager(use_default=True)
        if name in manager.da_keys() and sys._getframe(1).f_globals["__name__"].startswith("torch.distributed.fsdp."):
            module._parameters.pop(name, None)
            manager.set_da(name, dynamic._pytorch_managed)
        else:
            upstream(module, name)

    return [Edit(dynamic.DynamicModule, "__delattr__", delete)]


PATCH = Patch(
    name="modelopt-fsdp1-attributes",
    module="modelopt.torch.opt",
    errors=["No error: after .to() on an FSDP1 model, weights are no longer masked or quantized"],
    report_url=None,
    has_defect=_has_defect,
    edits=_edits,
)
