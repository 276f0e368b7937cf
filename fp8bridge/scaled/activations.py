"""Turning a layer's input into the matrix that the kernels take."""

import math

from torch import Tensor

from fp8bridge.kernels.reference import autocast_dtype


def as_tokens(x: Tensor) -> Tensor:
    """One row per token, in autocast's dtype where that is on."""
    dtype = autocast_dtype(x.device)
    if dtype is not None:
        x = x.to(dtype)
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def shaped_like(out: Tensor, x: Tensor) -> Tensor:
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])
