"""A view of the state of torchao's quantized optimizers forgets its dtype, and a DTensor holds such a view."""

import inspect
import sys
from typing import Any

import torch

from fp8bridge.patches.ledger import Edit, Patch

_CLASSES = {"subclass_8bit": "OptimState8bit", "subclass_4bit": "OptimState4bit", "subclass_fp8": "OptimStateFp8"}


def _classes() -> list[Any]:
    found = (getattr(sys.modules.get(f"torchao.optim.{file}"), name, None) for file, name in _CLASSES.items())
    # Older ones are always fp32.
    return [each for each in found if each is not None and "dtype" in inspect.signature(each.zeros).parameters]


def _has_defect() -> bool:
    dtypes = (torch.bfloat16, torch.float16)  # one may be the default, which a view falls back to
    states = (cls.zeros((256,), device="cpu", dtype=dtype) for cls in _classes() for dtype in dtypes)
    return any(each.view(256).dtype != each.dtype for each in states)


def _edit(cls: Any) -> Edit:
    upstream = cls.__torch_dispatch__

    def dispatch(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = upstream(func, types, args, kwargs or {})
        if type(out) is not cls or type(args[0]) is not cls or out.dtype == args[0].dtype or "dtype" in (kwargs or ()):
            return out
        names, (*attributes, _dtype) = out.__tensor_flatten__()
        return cls.__tensor_unflatten__({name: getattr(out, name) for name in names}, [*attributes, args[0].dtype])

    return Edit(cls, "__torch_dispatch__", classmethod(dispatch))


PATCH = Patch(
    name="torchao-optimizer-dtype",
    module="torchao",
    errors=[
        "expected dtype torch.bfloat16 for `end`, but got dtype torch.float32",
        "OptimState8bit dispatch: attempting to run unimplemented operator/function: …aten.view",
    ],
    has_defect=_has_defect,
    edits=lambda: [_edit(cls) for cls in _classes()],
)
