"""The installed Transformer Engine, whose Python code may be there without a GPU or without its compiled half."""

import functools
import importlib
import inspect
from importlib.util import find_spec
from typing import Any

import torch

from fp8bridge.kernels.scaling import ALIGNMENT

if find_spec("transformer_engine") is None:
    raise ImportError("No module named 'transformer_engine'")


@functools.cache
def import_failure() -> str | None:
    try:
        importlib.import_module("transformer_engine.pytorch")
    except Exception as error:  # a missing library shows as RuntimeError, OSError, AssertionError or ImportError
        return f"Transformer Engine cannot be imported ({type(error).__name__}: {str(error).strip().splitlines()[0]})"
    return None


def module(name: str = "pytorch") -> Any:
    return importlib.import_module(f"transformer_engine.{name}")


@functools.cache
def fallback_reason(device_type: str, recipe: str) -> str | None:
    if failure := import_failure():
        return failure
    if torch.device(inspect.signature(module().Linear.__init__).parameters["device"].default).type != device_type:
        return "Transformer Engine's kernels need an NVIDIA GPU"
    check = {"blockwise": "check_fp8_block_scaling_support", "mxfp8": "check_mxfp8_support"}.get(recipe)
    try:
        works, reason = getattr(module("pytorch.fp8"), check or "check_fp8_support")()
    except (RuntimeError, AssertionError, TypeError) as error:  # it takes a CUDA build and a device for granted
        works, reason = False, repr(error)
    return None if works else f"Transformer Engine has no such kernels here ({reason.rstrip('.')})"


def state() -> Any:
    return module("pytorch.fp8").FP8GlobalStateManager


def alignment() -> int:
    """What every size must be a multiple of, under the recipe of the autocast that is open."""
    recipe = state().get_fp8_recipe()
    return 32 if state().is_fp8_enabled() and getattr(recipe, "mxfp8", bool)() else ALIGNMENT


def is_in_autocast() -> bool:
    shared = getattr(state(), "quantization_state", None)
    return bool(state().FP8_AUTOCAST_DEPTH if shared is None else shared.autocast_depth)


def autocast(enabled: bool, recipe: Any, group: Any) -> Any:
    if hasattr(module(), "autocast"):  # from 2.9 on
        return module().autocast(enabled=enabled, recipe=recipe, amax_reduction_group=group)
    return module().fp8_autocast(enabled=enabled, fp8_recipe=recipe, fp8_group=group)
