"""`Float8Tensor` lacks many ops, gets some wrong, and has no backward. Its matrices go to our op table instead."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.scaled import ops
from fp8bridge.scaled.functions import FUNCTIONS
from fp8bridge.scaled.wrappers import dequantized

aten = torch.ops.aten


def _has_defect() -> bool:
    from torchao.quantization import Float8Tensor

    return aten.new_zeros.default not in Float8Tensor._ATEN_OP_TABLE[Float8Tensor]


def _edits() -> list[Edit]:
    from fp8bridge.adapters.torchao.inference import Float8Tensor  # type: ignore[attr-defined]

    upstream_ops = Float8Tensor._ATEN_OP_TABLE[Float8Tensor]
    upstream_dispatch = Float8Tensor.__torch_dispatch__.__func__
    upstream_function = Float8Tensor.__torch_function__.__func__
    upstream_dequantize = Float8Tensor.dequantize

    def only_matrices(values: Any) -> bool:
        return all(type(v) is Float8Tensor and v.qdata.dim() == 2 for v in values if isinstance(v, Float8Tensor))

    def dispatch(cls: type, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        ours = func not in upstream_ops or (ops.handler(func) and not _builds_a_stack(func, args))
        if ours and only_matrices(tree_leaves((args, kwargs))):
            return ops.dispatch(func, args, kwargs or {})
        return upstream_dispatch(cls, func, types, args, kwargs or {})

    def function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = FUNCTIONS.get(func)
        if found is not None and only_matrices(args) and not _has_fp8_input(Float8Tensor, func, args):
            with torch._C.DisableTorchFunctionSubclass():
                return found(*args, **kwargs or {})
        return upstream_function(cls, func, types, args, kwargs)

    def dequantize(self: Any, output_dtype: torch.dtype | None = None) -> Any:
        return dequantized(self, output_dtype) if only_matrices([self]) else upstream_dequantize(self, output_dtype)

    return [
        Edit(Float8Tensor, "__torch_dispatch__", classmethod(dispatch)),
        Edit(Float8Tensor, "__torch_function__", classmethod(function)),
        Edit(Float8Tensor, "dequantize", dequantize),
    ]


def _builds_a_stack(func: Any, args: Any) -> bool:
    """torchao's views from a matrix to a stack of experts are right, as long as its blocks are whole."""
    if func is not aten.unsqueeze.default and not (func is aten.view.default and len(args[1]) == 3):
        return False
    whole_blocks = not any(
        size % max(extent, 1) for size, extent in zip(args[0].shape, args[0].block_size, strict=True)
    )
    return whole_blocks and (func is aten.unsqueeze.default or args[1][-1] == args[0].shape[-1])


def _has_fp8_input(cls: type, func: Any, args: Any) -> bool:
    """torchao multiplies an activation that the caller has quantized."""
    is_product = func in (torch.nn.functional.linear, torch.matmul, torch.mm)
    return is_product and len(args) > 1 and isinstance(args[0], cls) and isinstance(args[1], cls)


PATCH = Patch(
    name="torchao-tensor-ops",
    package="torchao",
    error="Float8Tensor dispatch: attempting to run unimplemented operator/function",
    report_url="https://github.com/pytorch/ao/issues/1929",
    has_defect=_has_defect,
    edits=_edits,
)
