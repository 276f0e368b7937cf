"""Deep copies and pickles. Tensors that shared their codes before, and are copied together, share them afterwards."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge._torch.dispatch import shell
from fp8bridge.kernels.scaling import Scaled, check_codes, check_scales
from fp8bridge.tensor import geometry, recipes, writes
from fp8bridge.tensor.wrappers import base_of, is_fp8, reads_fp8, unpack

_ORIGIN = "_fp8bridge_origin"

on_unpickling: list[Callable[[], None]] = []
"""Called for each of our own tensors that arrives from a file, in a process where `prepare` may never run."""


def state_of(tensor: Tensor) -> dict[str, Any]:
    """Its attributes, and for a slice the scales of the whole. It adds nothing that needs fp8bridge to load."""
    origin = writes.origin_of(unpack(tensor)) if is_fp8(tensor) else None
    whole = {} if origin is None else {_ORIGIN: (tuple(geometry.of(origin.codes)), origin.scale, origin.block)}
    state: dict[str, Any] = vars(tensor) | whole
    if "shared_recipe" in state:
        state["recipe"] = state.pop("shared_recipe")[0]
    return state


def settle(tensor: Tensor) -> None:
    """Finishes a tensor that has been given the attributes from `state_of`."""
    if "codes" in vars(tensor):
        vars(tensor)["shared_recipe"] = [vars(tensor).pop("recipe")]
    if is_fp8(tensor):
        matrix = unpack(tensor)
        check_scales(matrix)
        if (origin := vars(tensor).pop(_ORIGIN, None)) is not None:
            writes.remember_slice(Scaled(matrix.codes.as_strided(*origin[0]), *origin[1:]), matrix)
    # A dict for map_location moves the parts, and leaves the wrapper around them claiming its old device.
    if reads_fp8(tensor) and (device := unpack(base_of(tensor)).codes.device) != tensor.device:
        moved = shell(type(tensor), tensor.shape, tensor.stride(), tensor.dtype, device)
        vars(moved).update(vars(tensor))
        torch.utils.swap_tensors(tensor, moved.requires_grad_(tensor.requires_grad))


def with_state(like: Tensor, state: dict[str, Any], device: torch.device) -> Tensor:
    return _assembled(type(like), (like.shape, like.stride()), like.dtype, state, device)


def deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    # Inside a torch function, an inner FP8 tensor would not find its way here by itself. And torch copies any other
    # wrapper by its clone, which in one old class copies nothing.
    state = {
        key: (deep_copy if hasattr(each, "__tensor_flatten__") and vars(each) else copy.deepcopy)(each, memo)
        for key, each in state_of(tensor).items()
    }
    return with_state(tensor, state, tensor.device).requires_grad_(tensor.requires_grad)


def reduce(tensor: Tensor) -> tuple[Any, ...]:
    """For our own classes. torch's way to pickle a wrapper refuses a function for `map_location`."""
    state = state_of(tensor)
    if "codes" in state:  # in types that every unpickler takes
        codes, recipe = state["codes"], state["recipe"]
        state |= {"codes": (codes.view(torch.uint8), codes.dtype), "recipe": recipes.to_tuples(recipe)}
    return rebuild, (type(tensor), (tuple(tensor.shape), tensor.stride()), tensor.dtype, tensor.requires_grad, state)


def rebuild(cls: type, layout: Any, dtype: torch.dtype, requires_grad: bool, state: dict[str, Any]) -> Tensor:
    """Users' files name this function, and depend on its arguments."""
    if "codes" in state:
        state = state | {"codes": Tensor.view(*state["codes"]), "recipe": recipes.from_tuples(state["recipe"])}
    device = next(value.device for value in state.values() if isinstance(value, Tensor))
    tensor = _assembled(cls, layout, dtype, state, device)
    notify_unpickled(tensor)
    return tensor.requires_grad_(requires_grad)


def notify_unpickled(tensor: Tensor) -> None:
    check_unpickled(tensor)
    for listener in on_unpickling:
        listener()


def check_unpickled(tensor: Tensor) -> None:
    if is_fp8(tensor) and type(unpack(tensor).codes) is Tensor:  # else it is fake, and has no values
        check_codes(unpack(tensor), f"A pickled FP8 weight of shape {tuple(tensor.shape)}")


def _assembled(cls: type, layout: Any, dtype: torch.dtype, state: dict[str, Any], device: torch.device) -> Tensor:
    out: Tensor = shell(cls, layout[0], layout[1], dtype, device)
    vars(out).update(state)
    settle(out)
    return out
