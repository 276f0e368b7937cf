"""torchao's FP8 weights lack many ops, get some wrong, and have no backward. Their matrices go to our op table."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fp8bridge.kernels import devices
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.scaled import ops
from fp8bridge.scaled.functions import FUNCTIONS
from fp8bridge.scaled.stored import PRODUCTS
from fp8bridge.scaled.wrappers import dequantized, is_fp8, unpack

aten = torch.ops.aten


def _has_defect() -> bool:
    from fp8bridge.adapters.torchao import weights

    def implemented(cls: Any) -> Any:
        table = cls._ATEN_OP_TABLE if hasattr(cls, "_ATEN_OP_TABLE") else cls._ATEN_OP_OR_TORCH_FN_TABLE
        return table.get(cls, table)

    return any(aten.new_zeros.default not in implemented(cls) for cls in weights.classes())


def _edits() -> list[Edit]:
    from fp8bridge.adapters.torchao import weights

    return [edit for cls in weights.classes() for edit in _edits_for(cls)]


def _edits_for(owner: Any) -> list[Edit]:
    from torchao.utils import TorchAOBaseTensor

    upstream_dispatch, upstream_function = owner.__torch_dispatch__.__func__, owner.__torch_function__.__func__
    upstream_dequantize, upstream_to = owner.dequantize, owner.to

    def all_fp8(values: Any) -> bool:
        """Other dtypes, and stacks of matrices, stay torchao's."""
        return all(is_fp8(value) for value in values if isinstance(value, TorchAOBaseTensor))

    def dispatch(cls: type, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if not all_fp8(tree_leaves((args, kwargs))):
            return upstream_dispatch(cls, func, types, args, kwargs or {})
        if ops.handler(func) and not _builds_a_stack(func, args):
            return ops.dispatch(func, args, kwargs or {})
        try:
            return upstream_dispatch(cls, func, types, args, kwargs or {})
        except NotImplementedError:
            return ops.dispatch(func, args, kwargs or {})

    def function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Older torchao keeps functions and ops in one table, and would answer these before they are dispatched.
        passes = isinstance(func, torch._ops.OpOverload) or func is torch.nn.functional.embedding
        found = func if passes else FUNCTIONS.get(func)
        if found is not None and len(args) > 1 and func in PRODUCTS and isinstance(args[0], TorchAOBaseTensor):
            # An input that was quantized beforehand, as with static scales. torchao multiplies it where it can.
            if is_fp8(args[1]) and devices.has_fp8_cores(unpack(args[1]).codes.device):
                found = None
            elif is_fp8(args[1]):
                args = (args[0].dequantize(), *args[1:])
        if found is None or not all_fp8((*args, *(kwargs or {}).values())):
            return upstream_function(cls, func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return found(*args, **kwargs or {})

    def dequantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_fp8(self):
            return upstream_dequantize(self, *args, **kwargs)
        return dequantized(self, args[0] if args else kwargs.get("output_dtype"))

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (Tensor.to if is_fp8(self) else upstream_to)(self, *args, **kwargs)

    return [
        Edit(owner, "__torch_dispatch__", classmethod(dispatch)),
        Edit(owner, "__torch_function__", classmethod(function)),
        Edit(owner, "dequantize", dequantize),
        *([Edit(owner, "to", to)] if upstream_to is not Tensor.to else []),
    ]


def _builds_a_stack(func: Any, args: Any) -> bool:
    """`Float8Tensor`'s views from a matrix to a stack of experts are right, as long as its blocks are whole."""
    if func is not aten.unsqueeze.default and not (func is aten.view.default and len(args[1]) == 3):
        return False
    if not hasattr(args[0], "qdata") or args[0].numel() == 0:
        return False
    whole_blocks = not any(size % extent for size, extent in zip(args[0].shape, args[0].block_size, strict=True))
    return whole_blocks and (func is aten.unsqueeze.default or args[1][-1] == args[0].shape[-1])


PATCH = Patch(
    name="torchao-tensor-ops",
    module="torchao",
    errors=[
        "Float8Tensor dispatch: attempting to run unimplemented operator/function",
        "AffineQuantizedTensor dispatch: attempting to run unimplemented operator/function",
        "LinearActivationQuantizedTensor dispatch: attempting to run unimplemented operator/function",
        "No error: slices, cat, copy_ and .to(dtype) of FP8 weights give wrong values",
    ],
    report_url="https://github.com/pytorch/ao/issues/1929",
    has_defect=_has_defect,
    edits=_edits,
)
