"""When FSDP1 takes a weight off its module, ModelOpt forgets to mask or quantize that weight from then on."""

import importlib
from typing import Any

from torch import nn

from fp8bridge._torch.fsdp import FSDP1_PARAMETER_MODULE
from fp8bridge._torch.modules import own_parameters
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.opt.dynamic import DynamicModule

    class Probe(DynamicModule):  # type: ignore[misc]
        def _setup(self) -> None:
            self._register_dynamic_attribute("weight", lambda module, weight: weight)

    layer: Any = Probe.convert(nn.Linear(1, 1, device="meta"))
    del layer.weight
    return "weight" not in layer._get_dm_attribute_manager().da_keys()


def _edits() -> list[Edit]:
    from modelopt.torch.opt import dynamic

    def delete(module: Any, name: str) -> None:
        is_dynamic = isinstance(module, dynamic.DynamicModule)
        if is_dynamic and name in (manager := module._get_dm_attribute_manager(use_default=True)).da_keys():
            own_parameters(module).pop(name, None)
            manager.set_da(name, dynamic._pytorch_managed)
        else:
            delattr(module, name)

    # It hides the builtin in that file alone, so anyone else who deletes a weight is still taken at their word.
    return [Edit(importlib.import_module(FSDP1_PARAMETER_MODULE), "delattr", delete, may_be_new=True)]


PATCH = Patch(
    name="modelopt-fsdp1-attributes",
    module="modelopt.torch.opt",
    errors=["No error: after .to() on an FSDP1 model, weights are no longer masked or quantized"],
    has_defect=_has_defect,
    edits=_edits,
)
