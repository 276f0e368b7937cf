"""torchao's FP8 weights lack many ops, get some wrong, and have no backward. Their matrices go to our op table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge._torch.dispatch import without_torch_function
from fp8bridge._torch.pytree import tree_leaves
from fp8bridge.functional.stored import PRODUCTS
from fp8bridge.kernels import devices
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor import ops, serialization, subclass
from fp8bridge.tensor.wrappers import WRAPPERS, dequantized, is_fp8, is_view, reads_fp8, unpack, with_layout

_PROBES: tuple[Callable[[Any], Any], ...] = (
    lambda weight: weight.abs(),
    lambda weight: weight.cumsum(0),
    lambda weight: weight.new_zeros(2, 2) + weight[1:3, 1:3],
    lambda weight: weight.T.contiguous().view(-1)[3:],
    lambda weight: torch.cat([weight[1:], weight]).to(torch.bfloat16),
    lambda weight: (weight[1:].zero_(), weight)[1],
)


def _has_defect() -> bool:
    """Unless all of a range of ops are right. The classes without `from_hp` have only a few, by design."""
    from fp8bridge.adapters.torchao import weights

    return any(
        not hasattr(cls, "from_hp") or not all(_is_right(cls, op) for op in _PROBES) for cls in weights.classes()
    )


def _is_right(cls: Any, op: Callable[[Any], Any]) -> bool:
    try:
        weight = cls.from_hp(torch.arange(1.0, 17.0, device="cpu").view(4, 4))
        want, got = op(weight.dequantize()), op(weight)
        return bool(torch.allclose(got.dequantize() if isinstance(got, cls) else got, want, rtol=0.01))
    except Exception:  # whichever way it fails
        return False


def _edits() -> list[Edit]:
    from fp8bridge.adapters.torchao import weights

    classes = weights.classes()
    return [
        edit
        for cls in classes
        for edit in (*_op_edits(cls), *_copying_edits(cls), Edit(cls, weights.IN_OP_TABLE, True, may_be_new=True))
    ]


def _op_edits(owner: Any) -> list[Edit]:
    from torchao.utils import TorchAOBaseTensor

    upstream_dispatch = owner.__torch_dispatch__.__func__
    upstream_function = getattr(owner.__torch_function__, "__func__", _as_ops)
    upstream_dequantize, upstream_to = owner.dequantize, owner.to

    def all_fp8(values: Any) -> bool:
        """Other dtypes, and stacks of matrices that were quantized as stacks, stay torchao's."""
        return all(reads_fp8(value) for value in values if isinstance(value, TorchAOBaseTensor))

    def dispatch(cls: type, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        joins_stacks = func is torch.ops.aten.cat.default and all(
            type(each) is cls and is_view(each) for each in args[0]
        )
        if joins_stacks or not all_fp8(tree_leaves((args, kwargs))):
            return upstream_dispatch(cls, func, types, args, kwargs or {})
        return ops.dispatch(func, args, kwargs or {})

    def function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and len(args) > 1 and is_fp8(args[1]) and isinstance(args[0], TorchAOBaseTensor):
            # An input that was quantized beforehand, as with static scales. torchao multiplies it where it can.
            if devices.has_fp8_cores(unpack(args[1]).codes.device):
                return upstream_function(cls, func, types, args, kwargs)
            args = (args[0].dequantize(), *args[1:])
        if not all_fp8((*args, *(kwargs or {}).values())):
            return upstream_function(cls, func, types, args, kwargs)
        return subclass.call(func, args, kwargs or {})

    def dequantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not reads_fp8(self):
            return upstream_dequantize(self, *args, **kwargs)
        return dequantized(self, args[0] if args else kwargs.get("output_dtype"))

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (Tensor.to if reads_fp8(self) else upstream_to)(self, *args, **kwargs)

    return [
        Edit(owner, "__torch_dispatch__", classmethod(dispatch)),
        Edit(owner, "__torch_function__", classmethod(function)),
        Edit(owner, "dequantize", dequantize),
        *([Edit(owner, "to", to)] if upstream_to is not Tensor.to else []),
    ]


def _as_ops(cls: type, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """For a class that has no `__torch_function__` of its own."""
    with without_torch_function():
        return func(*args, **kwargs or {})


def _copying_edits(owner: Any) -> list[Edit]:
    """A view keeps its strides and its shared scales through a pickle, which still loads without fp8bridge."""
    from fp8bridge.adapters.torchao import weights

    wrapper: Any = WRAPPERS[owner]
    upstream_set = owner.__setstate__
    upstream_flatten, upstream_unflatten = owner.__tensor_flatten__, owner.__tensor_unflatten__

    def set_state(self: Any, state: dict[str, Any]) -> None:
        if upstream_set is Tensor.__setstate__:
            vars(self).update(state)
        else:
            upstream_set(self, state)
        serialization.settle(self)
        serialization.check_unpickled(self)

    def flatten(self: Any) -> Any:
        (parts, attributes), notes = upstream_flatten(self), weights.stack_notes(self)
        return parts, attributes | {weights.OF_STACK: notes} if notes else attributes

    def unflatten(parts: Any, attributes: Any, shape: Any, stride: Any) -> Any:
        out = upstream_unflatten(parts, attributes, shape, stride)
        vars(out).update(attributes.get(weights.OF_STACK, {}) if isinstance(attributes, dict) else {})
        return with_layout(out, stride) if stride is not None and is_fp8(out) else out

    return [
        Edit(owner, "__getstate__", lambda self: wrapper.pickled_state(self), may_be_new=True),
        Edit(owner, "__setstate__", set_state),
        Edit(owner, "__tensor_flatten__", flatten),
        Edit(owner, "__tensor_unflatten__", staticmethod(unflatten)),
    ]


PATCH = Patch(
    name="torchao-tensor-ops",
    module="torchao",
    errors=[
        "Float8Tensor dispatch: attempting to run unimplemented operator/function",
        "MXTensor dispatch: attempting to run unimplemented operator/function",
        "AffineQuantizedTensor dispatch: attempting to run unimplemented operator/function",
        "LinearActivationQuantizedTensor dispatch: attempting to run unimplemented operator/function",
        "No error: slices, cat, copy_ and .to(dtype) of FP8 weights give wrong values",
    ],
    report_url="https://github.com/pytorch/ao/issues/1929",
    has_defect=_has_defect,
    edits=_edits,
)
