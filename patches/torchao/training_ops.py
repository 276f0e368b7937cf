"""The training tensor has only the ops that torchao's own linear calls, and gathers in a dtype that gloo refuses."""

from typing import Any

import torch

from fp8bridge._torch.dispatch import collective_ops
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor import ops
from fp8bridge.tensor.wrappers import dequantized

aten = torch.ops.aten
_ONE_SCALE_ONLY = (aten.slice.Tensor, aten.split.Tensor, aten.clone.default, aten.transpose.int, aten.sum.dim_IntList)


def _has_defect() -> bool:
    from torchao.float8.float8_ops import FLOAT8_OPS_TABLE

    return (
        not {aten.abs.default, aten.permute.default, aten.select.int, aten.constant_pad_nd.default}
        <= FLOAT8_OPS_TABLE.keys()
    )


def _edits() -> list[Edit]:
    from torchao.float8.float8_ops import FLOAT8_OPS_TABLE

    from fp8bridge.adapters.torchao.training_tensor import TrainingTensor, with_codes

    upstream = TrainingTensor.__torch_dispatch__.__func__

    def dispatch(cls: type, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        first = args[0] if args and isinstance(args[0], TrainingTensor) else None
        one_scale = first is not None and first._axiswise_dim is None
        if func is collective_ops.all_gather_into_tensor.default and first is not None and one_scale and first.is_cpu:
            gathered = collective_ops.wait_tensor(func(first._data.contiguous().view(torch.uint8), *args[1:]))
            return with_codes(first, gathered.view(first._data.dtype))
        is_scalar = first is not None and first._scale.dim() == 0  # whatever axis it names
        if func in FLOAT8_OPS_TABLE and (one_scale or is_scalar or func not in _ONE_SCALE_ONLY):
            return upstream(cls, func, types, args, kwargs)
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # a DTensor goes first
        if func.is_view and first is not None and one_scale and func is not aten.view.dtype:
            parts = func(first._data, *args[1:], **kwargs or {})
            return [with_codes(first, part) for part in parts] if isinstance(parts, list) else with_codes(first, parts)
        return ops.dispatch(func, args, kwargs or {})

    return [
        Edit(TrainingTensor, "__torch_dispatch__", classmethod(dispatch)),
        Edit(TrainingTensor, "dequantize", dequantized),
    ]


PATCH = Patch(
    name="torchao-training-ops",
    module="torchao",
    errors=["attempting to run aten.…, this is not supported"],
    has_defect=_has_defect,
    edits=_edits,
)
