"""Accelerate moves a parameter by calling `type(old)(new, requires_grad=...)`, which torchao's weights cannot take."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8


def _has_defect() -> bool:
    """Reads Accelerate's source, because importing it would slow the start of every torchao script."""
    spec = find_spec("accelerate")
    if spec is None or spec.origin is None:
        return False
    return b'"torchao"' not in (Path(spec.origin).parent / "utils" / "modeling.py").read_bytes()


def _edits() -> list[Edit]:
    from fp8bridge.adapters.torchao import weights

    return [edit for cls in weights.classes() for edit in _edits_for(cls)]


def _edits_for(owner: Any) -> list[Edit]:
    upstream_new, upstream_init = owner.__new__, owner.__init__

    def is_rewrapping(args: Any, kwargs: Any) -> bool:
        return len(args) == 1 and kwargs.keys() == {"requires_grad"} and is_fp8(args[0])

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs) if is_rewrapping(args, kwargs) else upstream_new(cls, *args, **kwargs)

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if not is_rewrapping(args, kwargs):
            upstream_init(self, *args, **kwargs)

    edits = [Edit(owner, "__new__", staticmethod(new)), Edit(owner, "__init__", init)]
    if "tensor_impl" in upstream_init.__code__.co_varnames:
        # Accelerate 1.1 knows this attribute by the name that it had in torchao 0.6.
        edits.append(Edit(owner, "layout_tensor", property(lambda tensor: tensor.tensor_impl)))
    return edits


PATCH = Patch(
    name="accelerate-offloading",
    module="torchao",
    errors=["__new__() got an unexpected keyword argument 'requires_grad'"],
    has_defect=_has_defect,
    edits=_edits,
)
