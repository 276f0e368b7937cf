"""FSDP2 pads a shard in a buffer from `new_zeros`. That must be FP8, where anyone else wants a float tensor.

The call looks like any other, so the patch `torch-fsdp-stored` marks it.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from torch import Tensor

PADDED_ROWS = "_fp8bridge_padded_rows"
"""An attribute of a shard: the height of FSDP's buffer that it was cut from.

Every rank must send that many rows. The five-argument hook is told the size, but lets no scales ride along with a short
shard, so we use the one-argument hook and have the op table carry the height.
"""
GATHERED_DTYPE = "_fp8bridge_gathered_dtype"

_is_padding = contextvars.ContextVar("is_padding", default=False)


@contextlib.contextmanager
def by_fsdp() -> Iterator[None]:
    token = _is_padding.set(True)
    try:
        yield
    finally:
        _is_padding.reset(token)


def is_by_fsdp() -> bool:
    return _is_padding.get()


def keep_notes(out: Tensor, source: Tensor) -> Tensor:
    vars(out).update({name: vars(source)[name] for name in (PADDED_ROWS, GATHERED_DTYPE) if name in vars(source)})
    return out
