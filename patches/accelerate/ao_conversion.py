"""With torchao, Accelerate wraps each weight in a new parameter, and leaves the old one in the optimizer.

It also replaces layers that are in FP8 already, and loses hooks and a subclass's forward. Here it converts in place.
"""

import dataclasses
import functools
from typing import Any

from torch import nn

from fp8bridge.patches.accelerate import in_place
from fp8bridge.patches.ledger import Edit, Patch, with_attributes
from fp8bridge.planning.plan import Request


def _has_defect() -> bool:
    from accelerate import Accelerator

    return hasattr(Accelerator, "_prepare_ao")


def _edits() -> list[Edit]:
    from accelerate import Accelerator

    upstream = Accelerator._prepare_ao

    def prepare_ao(accelerator: Any, *args: Any) -> Any:
        from torchao.float8 import Float8LinearConfig

        from fp8bridge.adapters.torchao import backend

        if (handler := accelerator.ao_recipe_handler) is None:  # the script has asked for another precision
            return args
        config = handler.config or Float8LinearConfig()
        if isinstance(backend.ADAPTER, backend.OldTorchaoAdapter):  # only FSDP2 mends its optimizer
            gathers = config.enable_fsdp_float8_all_gather and accelerator.is_fsdp2
            with with_attributes(handler, config=dataclasses.replace(config, enable_fsdp_float8_all_gather=gathers)):
                return upstream(accelerator, *args)
        for model in (each for each in args if isinstance(each, nn.Module)):
            chosen = functools.partial(_is_chosen, handler.module_filter_func or _default_filter(model))
            request = Request("torchao", recipe=config, include=chosen, skip=functools.partial(_is_not, chosen))
            for layer in in_place.convert(model, request):
                if not config.enable_fsdp_float8_all_gather:
                    vars(layer).pop("gathered_cast", None)
        return args

    return [Edit(Accelerator, "_prepare_ao", prepare_ao)]


def _default_filter(model: nn.Module) -> Any:
    from accelerate.utils import ao

    return functools.partial(ao.filter_linear_layers, layers_to_filter=ao.find_first_last_linear_layers(model))


def _is_chosen(accepts: Any, name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and bool(accepts(module, name))


def _is_not(chosen: Any, name: str, module: nn.Module) -> bool:
    return not chosen(name, module)


PATCH = Patch(
    name="accelerate-ao-conversion",
    module="accelerate",
    errors=["No error: with mixed_precision='fp8' on torchao, the FP8 layers do not train"],
    has_defect=_has_defect,
    edits=_edits,
)
