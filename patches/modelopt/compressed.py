"""A weight from `mtq.compress` cannot be copied, offloaded or loaded, and keeps its old dtype through a cast."""

from typing import Any

import torch

from fp8bridge._torch.modules import own_parameters
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch import quantization
    from modelopt.torch.quantization.qtensor import QTensorWrapper

    return hasattr(quantization, "compress") and "__deepcopy__" not in vars(QTensorWrapper)


def _edits() -> list[Edit]:
    from modelopt.torch.quantization.nn.modules.quant_linear import RealQuantLinear
    from modelopt.torch.quantization.qtensor import QTensorWrapper

    upstream, upstream_setup, upstream_new = RealQuantLinear._apply, RealQuantLinear._setup, QTensorWrapper.__new__

    upstream_to = QTensorWrapper.to

    def copied(weight: Any, memo: dict[int, Any]) -> Any:
        metadata = dict(weight.metadata)
        return QTensorWrapper(metadata["qtensor_class"](metadata["shape"], metadata["dtype"], weight.data.clone()))

    def apply(layer: Any, convert: Any, *args: Any, **kwargs: Any) -> Any:
        weight = own_parameters(layer).get("weight")
        if not isinstance(weight, QTensorWrapper):
            return upstream(layer, convert, *args, **kwargs)
        dtype = convert(torch.empty(0, dtype=weight.metadata["dtype"], device=weight.device)).dtype
        if dtype == weight.metadata["dtype"]:
            return upstream(layer, convert, *args, **kwargs)
        weight.metadata["dtype"] = dtype

        def keeping_codes(tensor: torch.Tensor) -> Any:
            is_codes = tensor.element_size() == 1 and tensor.is_floating_point()
            return tensor.to(convert(tensor.new_empty(0)).device) if is_codes else convert(tensor)

        return upstream(layer, keeping_codes, *args, **kwargs)

    def new(cls: Any, qtensor: Any, *args: Any, requires_grad: bool | None = None, **kwargs: Any) -> Any:
        """Accelerate makes a parameter of the old one's class, from the codes alone."""
        return upstream_new(cls, qtensor, *args, **kwargs) if requires_grad is None else _Codes(qtensor.data, False)

    def to(weight: Any, *args: Any, **kwargs: Any) -> Any:
        """Its own moves the codes in place, which cannot reach the meta device."""
        if (kwargs.get("device") or next(iter(args), None)) not in ("meta", torch.device("meta")):
            return upstream_to(weight, *args, **kwargs)
        about = weight.metadata
        return QTensorWrapper(about["qtensor_class"](about["shape"], about["dtype"], weight.data.to("meta")))

    def setup(layer: Any) -> None:
        upstream_setup(layer)
        table: Any = own_parameters(layer)
        table.__class__ = type(type(table).__name__, (type(table),), {"__setitem__": set_parameter})

    def set_parameter(table: Any, key: str, value: Any) -> None:
        if isinstance(value, _Codes):
            old = table[key]
            dtype = value.dtype if value.element_size() > 1 else old.metadata["dtype"]  # a loader may have cast them
            value = QTensorWrapper(
                old.metadata["qtensor_class"](old.metadata["shape"], dtype, value.data.to(old.data.dtype))
            )
        super(type(table), table).__setitem__(key, value)

    return [
        Edit(QTensorWrapper, "__deepcopy__", copied),
        Edit(QTensorWrapper, "__new__", staticmethod(new)),
        Edit(QTensorWrapper, "to", to),
        Edit(RealQuantLinear, "_apply", apply),
        Edit(RealQuantLinear, "_setup", setup),
    ]


class _Codes(torch.nn.Parameter):
    """On their way into a layer, which knows what they stand for."""


PATCH = Patch(
    name="modelopt-compressed",
    module="modelopt.torch.quantization",
    errors=[
        "argument of type 'bool' is not iterable",
        "QTensorWrapper.__new__() takes 2 positional arguments but 3 were given",
        "QTensorWrapper.__new__() got an unexpected keyword argument 'requires_grad'",
        "self and mat2 must have the same dtype",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
