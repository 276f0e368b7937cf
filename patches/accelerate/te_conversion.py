"""Accelerate copies each layer into a new `te.Linear`, and loses what it replaces.

That is DTensors, ties, frozen flags, hooks, eval mode and a subclass's forward. Here it converts in place instead.
"""

import functools
from typing import Any

from torch import nn

from fp8bridge.layers import kinds
from fp8bridge.patches import te_history
from fp8bridge.patches.accelerate import in_place
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning.plan import Request


def _has_defect() -> bool:
    from accelerate import accelerator

    return hasattr(accelerator.Accelerator, "_prepare_fsdp2") and hasattr(accelerator, "convert_model")


def _is_a_known_layer(name: str, module: nn.Module) -> bool:
    return bool(kinds.claimed(module))


def _edits() -> list[Edit]:
    from accelerate import Accelerator

    upstream_save, upstream_load = Accelerator.save_state, Accelerator.load_state

    def prepare_te(accelerator: Any, *args: Any) -> list[Any]:
        for model in (each for each in args if isinstance(each, nn.Module)):
            # Accelerate leaves out neither heads nor routers.
            in_place.convert(model, Request("te", recipe=_recipe(accelerator), include=_is_a_known_layer))
        return list(args)

    @functools.wraps(upstream_save)
    def save_state(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        """A hook is told the folder, which Accelerate may choose. It is not told the models that FSDP has sharded."""
        with accelerator.register_save_state_pre_hook(lambda *given: te_history.save(accelerator._models, given[-1])):
            return upstream_save(accelerator, *args, **kwargs)

    @functools.wraps(upstream_load)
    def load_state(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        with accelerator.register_load_state_pre_hook(lambda *given: te_history.load(accelerator._models, given[-1])):
            return upstream_load(accelerator, *args, **kwargs)

    return [
        Edit(Accelerator, "_prepare_te", prepare_te),
        Edit(Accelerator, "save_state", save_state),
        Edit(Accelerator, "load_state", load_state),
    ]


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
    errors=[
        "aten.copy_.default… got mixed torch.Tensor and DTensor, need to convert all torch.Tensor to DTensor",
        "No error: the layers after one that does not fit stay float, and ties, frozen flags and hooks are lost",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
