"""Accelerate copies each layer into a new `te.Linear`, and loses what it replaces.

That is DTensors, ties, frozen flags, hooks, eval mode and a subclass's forward. Here it converts in place instead.
"""

from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge.errors import NothingToConvertError, warn
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import checks, conversion
from fp8bridge.planning.plan import Request

_HOOKED, _HISTORY = "_fp8bridge_saves_history", "fp8_history.safetensors"


def _has_defect() -> bool:
    from accelerate import Accelerator

    return hasattr(Accelerator, "_prepare_fsdp2") and "convert_model" in Accelerator._prepare_te.__code__.co_names


def _edits() -> list[Edit]:
    from accelerate import Accelerator

    def prepare_te(accelerator: Any, *args: Any) -> list[Any]:
        if not vars(accelerator).get(_HOOKED):
            vars(accelerator)[_HOOKED] = True
            accelerator.register_save_state_pre_hook(_save_history)
            accelerator.register_load_state_pre_hook(_load_history)
        for model in (each for each in args if isinstance(each, nn.Module) and not _te_layers(each)):
            # Accelerate leaves out neither heads nor routers.
            request = Request("te", recipe=_recipe(accelerator), include=lambda name, module: True)
            try:
                conversion.apply(model, checks.agreed_plan(model, request))
            except NothingToConvertError as error:  # the model may be made of Transformer Engine's own layers
                warn(str(error))
        return list(args)

    return [Edit(Accelerator, "_prepare_te", prepare_te)]


def _te_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "te_scheme" in vars(module)]


def _histories(models: list[nn.Module]) -> dict[str, Tensor]:
    layers = enumerate(layer for model in models for layer in _te_layers(model))
    return {f"{n}.{key}": each for n, layer in layers for key, each in adapters.load("te").hidden_state(layer).items()}


def _save_history(models: list[nn.Module], weights: object, folder: str) -> None:
    """Accelerate's own conversion has the history in the state dict, as a pickle. It is the same on all ranks."""
    if (history := _histories(models)) and not (dist.is_initialized() and dist.get_rank()):
        save_file({key: each.cpu() for key, each in history.items()}, Path(folder, _HISTORY))


def _load_history(models: list[nn.Module], folder: str) -> None:
    if Path(folder, _HISTORY).exists():
        saved = load_file(Path(folder, _HISTORY))
        for key, each in _histories(models).items():
            each.copy_(saved[key])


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
