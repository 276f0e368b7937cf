"""The base of our FP8 tensor classes, and the torch functions that any FP8 tensor sees before they are broken into ops.

Here alone can a copy that the caller asked for be told from a temporary inside one of torch's composite functions. The
first stays FP8. The second must be float, or the function's intermediate results would be rounded.
"""

import threading
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from fp8bridge._torch import autograd
from fp8bridge._torch.dispatch import is_parameter_attribute, without_torch_function
from fp8bridge.errors import UnsupportedOpError
from fp8bridge.tensor import geometry, serialization
from fp8bridge.tensor.wrappers import base_of, dequantized, is_fp8, unpack

_COPIES = frozenset(
    [
        "clone",
        "contiguous",
        "empty_like",
        "cat",
        "concat",
        "concatenate",
        "pad",
        "constant_pad_nd",
        "reshape",
        "reshape_as",
        "flatten",
        "to",
        "_to_copy",
        "type",
        "type_as",
        "cpu",
        "cuda",
        "xpu",
        "float",
        "double",
        "half",
        "bfloat16",
        "pin_memory",
        "_pin_memory",
    ]
)


class _Caller(threading.local):
    asks_for_copy: bool | None = None  # None: the op comes from C++, or from inside a DTensor


_caller = _Caller()


def call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with without_torch_function():
        if func in FUNCTIONS:
            return FUNCTIONS[func](*args, **kwargs)
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        outer, _caller.asks_for_copy = _caller.asks_for_copy, getattr(func, "__name__", "").partition(".")[0] in _COPIES
        try:
            return func(*args, **kwargs)
        finally:
            _caller.asks_for_copy = outer


def is_temporary(in_gradient_formulas: bool) -> bool:
    """Whether the copy that is being made is torch's own scratch space."""
    if _caller.asks_for_copy is None:
        return in_gradient_formulas and autograd.in_backward()
    return not _caller.asks_for_copy


def _set_data(tensor: Tensor, value: Tensor) -> None:
    """torch's own setter swaps only the outer shell, and would leave the old codes in use."""
    if type(value) is not type(tensor):
        if not is_fp8(tensor) or (value.shape, value.device) != (tensor.shape, tensor.device):
            raise UnsupportedOpError("Assigning .data of another shape or device")
        value = torch.empty_like(tensor.data, dtype=value.dtype).copy_(value.data)  # earlier views keep the old values
    attributes = {name: each for name, each in vars(value).items() if not is_parameter_attribute(name)}
    tensor.data = value
    vars(tensor).update({geometry.OFFSET: 0} | attributes)


def _share_memory(tensor: Tensor) -> Tensor:
    for part in unpack(base_of(tensor))[:2]:
        part.share_memory_()
    return tensor


def _numpy(tensor: Tensor, **options: Any) -> Any:
    array = dequantized(tensor).numpy(**options)
    array.flags.writeable = False  # a write would not reach the tensor
    return array


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.__deepcopy__: serialization.deep_copy,
    Tensor.share_memory_: _share_memory,
    Tensor.is_shared: lambda tensor: unpack(base_of(tensor)).codes.is_shared(),
    Tensor.tolist: lambda tensor: dequantized(tensor).tolist(),
    Tensor.numpy: _numpy,
    Tensor.__array__: lambda tensor, *args, **kwargs: dequantized(tensor).__array__(*args, **kwargs),
}
"""Each kind of weight adds its products."""


class Subclass(Tensor):
    op_table: ClassVar[Callable[..., Any]]  # set by the table, which makes instances of these classes

    def dequantize(self) -> Tensor:
        return dequantized(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return serialization.reduce(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (own := FUNCTIONS.get(func)) is None or kwargs:
            return call(func, args, kwargs or {})
        with without_torch_function():  # the same, with one call less on the way to a kernel
            return own(*args)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Subclass.op_table(func, args, kwargs or {})
