"""A weight from `mtq.compress` cannot be copied, and keeps its old dtype when the model gets a new one."""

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

    upstream = RealQuantLinear._apply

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

    return [Edit(QTensorWrapper, "__deepcopy__", copied), Edit(RealQuantLinear, "_apply", apply)]


PATCH = Patch(
    name="modelopt-compressed",
    module="modelopt.torch.quantization",
    errors=[
        "argument of type 'bool' is not iterable",
        "QTensorWrapper.__new__() takes 2 positional arguments but 3 were given",
        "self and mat2 must have the same dtype",
    ],
    report_url=None,
    has_defect=_has_defect,
    edits=_edits,
)
