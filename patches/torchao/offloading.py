"""Accelerate moves a parameter by calling `type(old)(new, requires_grad=...)`, which torchao's weights cannot take."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge._torch.modules import own_parameters
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8


def _has_defect() -> bool:
    """Moves a parameter that stands in for torchao's: it is from that package, and cannot be made anew."""
    from accelerate.utils.modeling import set_module_tensor_to_device

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise TypeError

    weight_class = type("Float8Tensor", (Tensor,), {"__module__": "torchao", "__new__": refuse})
    layer = nn.Module()
    own_parameters(layer)["weight"] = torch.ones(1, device="cpu").as_subclass(weight_class)
    try:
        set_module_tensor_to_device(layer, "weight", "meta")
    except TypeError:
        return True
    return False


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
    if "tensor_impl" in inspect.signature(upstream_init).parameters:
        # Accelerate 1.1 knows this attribute by the name that it had in torchao 0.6.
        edits.append(Edit(owner, "layout_tensor", property(lambda tensor: tensor.tensor_impl), may_be_new=True))
    return edits


PATCH = Patch(
    name="accelerate-offloading",
    module="torchao",
    waits_for="accelerate.utils.modeling",
    errors=["__new__() got an unexpected keyword argument 'requires_grad'"],
    has_defect=_has_defect,
    edits=_edits,
)
