"""Accelerate copies each layer into a new `te.Linear`, and loses what it replaces.

That is DTensors, ties, frozen flags, hooks, eval mode and a subclass's forward. `prepare` converts in place instead.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from fp8bridge.errors import NothingToConvertError, warn
from fp8bridge.patches.ledger import Edit, Patch

hooks: dict[str, Callable[..., Any]] = {}  # `prepare` enters itself here, as imports run only the other way


def _has_defect() -> bool:
    from accelerate import Accelerator

    return hasattr(Accelerator, "_prepare_fsdp2") and "convert_model" in Accelerator._prepare_te.__code__.co_names


def _edits() -> list[Edit]:
    from accelerate import Accelerator

    def prepare_te(accelerator: Any, *args: Any) -> list[Any]:
        for model in (each for each in args if isinstance(each, nn.Module)):
            try:
                hooks["prepare"](
                    model, "te", recipe=_recipe(accelerator), include=lambda name, module: True
                )  # as Accelerate does
            except NothingToConvertError as error:  # the model may be made of Transformer Engine's own layers
                warn(str(error))
        return list(args)

    return [Edit(Accelerator, "_prepare_te", prepare_te)]


def _recipe(accelerator: Any) -> Any:
    from transformer_engine.common import recipe

    handler = accelerator.te_recipe_handler or getattr(accelerator, "fp8_recipe_handler", None)
    options = {} if handler is None else handler.to_kwargs()
    options.pop("use_autocast_during_eval", None)
    if "fp8_format" in options:
        options["fp8_format"] = getattr(recipe.Format, options["fp8_format"])
    return (recipe.MXFP8BlockScaling if options.pop("use_mxfp8_block_scaling", False) else recipe.DelayedScaling)(
        **options
    )


PATCH = Patch(
    name="accelerate-te-conversion",
    module="accelerate",
    error="aten.copy_.default: got mixed torch.Tensor and DTensor, need to convert all torch.Tensor to DTensor",
    report_url=None,
    has_defect=_has_defect,
    edits=_edits,
)
