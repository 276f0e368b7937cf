"""The exception and the warning that the library raises."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable

import torch.distributed as dist


class Error(Exception):
    """A refusal. The message names the cause and the remedy."""


class Fp8Warning(UserWarning):
    """The model runs, but not in the way that was asked for."""


class NothingToConvertError(Error):
    """The model has no layer that could run in FP8."""


class UnsupportedOpError(Error, NotImplementedError):
    def __init__(self, what: object) -> None:
        super().__init__(
            f"{what} is not supported on an FP8 tensor. Call .dequantize() on it first, "
            "or pass its layer to prepare() in skip=."
        )


def warn(message: str, on_any_rank: bool = False) -> None:
    """Shown on rank 0 alone, at the first caller outside fp8bridge and torch. If made an error, any rank raises it."""
    has_group = dist.is_available() and dist.is_initialized()
    is_first = (dist.get_rank() == 0) if has_group else os.environ.get("RANK", "0") == "0"
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("fp8bridge", "torch"):
        frame, level = frame.f_back, level + 1
    with contextlib.nullcontext() if is_first or on_any_rank else warnings.catch_warnings(record=True):
        warnings.warn(message, Fp8Warning, stacklevel=level)


def listed(names: Iterable[str]) -> str:
    """The first few, for a message."""
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
