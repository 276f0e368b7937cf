"""The last cast of an input, kept for the next layer that reads the same one, as q, k and v do.

Nothing is kept outside the forward of a block that holds such layers, and each thread has a cache of its own. A write
shows in the tensor's version, as it does for autograd.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp8bridge._torch.autograd import version_of
from fp8bridge.kernels.ops import is_plain_eager

_Result = TypeVar("_Result")


class _Input(NamedTuple):
    """Equal views of one memory are the same input."""

    tensor: Tensor  # so that its memory is not freed and given to another
    version: int
    layout: tuple[Any, ...]

    def equals(self, earlier: "_Input") -> bool:
        return self[1:] == earlier[1:] and version_of(earlier.tensor) == earlier.version


class _Cache(threading.local):
    is_open = False
    last: tuple[_Input, object, Any] | None = None
    copy: tuple["weakref.ref[Tensor]", _Input | None] | None = None  # autocast's of the last input, and that input


_cache = _Cache()


def note_copy(copy: Tensor, x: Tensor) -> None:
    """Under autocast each layer makes a copy of its own, which is the same input still."""
    if not is_compiling() and _cache.is_open:
        _cache.copy = weakref.ref(copy), _input_of(x)


def _input_of(x: Tensor) -> _Input | None:
    """None if its cast is not to be shared. A tensor of `inference_mode` has no version."""
    if not is_plain_eager(x) or x.is_inference():
        return None
    if _cache.copy is not None and _cache.copy[0]() is x:
        return _cache.copy[1]
    stream = torch.cuda.current_stream(x.device) if x.is_cuda else None
    return _Input(x, version_of(x), (x.untyped_storage(), x.storage_offset(), x.shape, x.stride(), x.dtype, stream))


def shared(x: Tensor, how: object, cast: Callable[[], _Result]) -> _Result:
    """`cast()`, unless the last call was for the same input and the same `how`."""
    if is_compiling() or not _cache.is_open or (source := _input_of(x)) is None:
        return cast()
    how = how, x.dtype
    if _cache.last is None or _cache.last[1] != how or not source.equals(_cache.last[0]):
        _cache.last = None  # freed before the next is made
        _cache.last = source, how, cast()
    result: _Result = _cache.last[2]
    return result


def reset(is_open: bool) -> None:
    _cache.is_open, _cache.last, _cache.copy = is_open, None, None
