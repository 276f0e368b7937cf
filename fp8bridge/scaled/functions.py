"""The torch functions that must be caught above autograd, or that never reach the op table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fp8bridge.scaled import stored
from fp8bridge.scaled.ops import UnsupportedOpError
from fp8bridge.scaled.wrappers import dequantized, is_fp8, unpack


def _set_data(tensor: Tensor, value: Tensor) -> None:
    """torch's own setter swaps only the outer shell, and would leave the old codes in use."""
    if type(value) is type(tensor):
        tensor.data = value
        vars(tensor).update(vars(value))
    elif is_fp8(tensor) and (value.shape, value.dtype, value.device) == (tensor.shape, tensor.dtype, tensor.device):
        tensor.data.copy_(value)
    else:
        raise UnsupportedOpError("Assigning .data of another shape, dtype or device")


def _share_memory(tensor: Tensor) -> Tensor:
    for part in unpack(tensor)[:2]:
        part.share_memory_()
    return tensor


def _einsum(*args: Any) -> Tensor:
    return torch.einsum(*tree_map(lambda value: dequantized(value) if is_fp8(value) else value, args))


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **stored.PRODUCTS,
    torch.einsum: _einsum,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.share_memory_: _share_memory,
}
