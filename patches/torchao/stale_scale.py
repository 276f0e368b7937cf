"""A scale from `precompute_float8_dynamic_scale_for_fsdp` outlives the weights that it was computed for.

Version counters miss fused optimizers and `.data`, so writes are seen where they are dispatched. A write to any weight
retires the scales of all: a rank without a scale all-reduces for it, so ranks must not differ, even one whose shard of
that weight is empty.
"""

import inspect
from typing import Any

import torch

from fp8bridge._torch.dispatch import written_arguments
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.padding import is_by_fsdp

aten = torch.ops.aten
_SCALE, _COMPUTED_AT = "_precomputed_scale", "_fp8bridge_computed_at"


def _has_defect() -> bool:
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Weight

    one = torch.ones(1, 1, device="cpu")
    weight = Weight(
        one.clone(), None, *[torch.float8_e4m3fn] * ("dtype" in inspect.signature(Weight.__new__).parameters)
    )
    setattr(weight, _SCALE, one)
    weight.mul_(2)
    return getattr(weight, _SCALE) is one


def _edits() -> list[Edit]:
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Weight

    upstream, writes = Weight.__torch_dispatch__.__func__, [0]

    def get_scale(self: Any) -> Any:
        return vars(self).get(_SCALE) if vars(self).get(_COMPUTED_AT) == writes[0] else None

    def set_scale(self: Any, scale: Any) -> None:
        vars(self).update({_SCALE: scale, _COMPUTED_AT: writes[0]})

    def dispatch(cls: type, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if func is aten._foreach_norm.Scalar:  # how the scales are precomputed; torch refuses an empty shard
            args = (
                [
                    shard if shard.numel() else torch.zeros(1, dtype=shard.dtype, device=shard.device)
                    for shard in args[0]
                ],
                *args[1:],
            )
        out = upstream(cls, func, types, args, kwargs)
        # Before its first forward FSDP pads each short shard anew, on those ranks alone. That changes no value.
        if func in (aten.new_zeros.default, aten.slice.Tensor) and get_scale(args[0]) is not None and is_by_fsdp():
            set_scale(out, get_scale(args[0]))
        elif (
            any(isinstance(value, Weight) for value in written_arguments(func, args, kwargs or {})) and not is_by_fsdp()
        ):
            writes[0] += 1
        elif func.is_view and isinstance(out, torch.Tensor) and (scale := get_scale(args[0])) is not None:
            if not isinstance(out, Weight):  # as that of `t()` is not, and a write to it would go unseen
                _, notes = args[0].__tensor_flatten__()
                out = Weight.__tensor_unflatten__({"_tensor": out}, notes, out.shape, out.stride())
            set_scale(out, scale)
        return out

    return [
        Edit(Weight, _SCALE, property(get_scale, set_scale), may_be_new=True),
        Edit(Weight, "__torch_dispatch__", classmethod(dispatch)),
    ]


PATCH = Patch(
    name="torchao-stale-scale",
    module="torchao",
    errors=["No error: weights that have grown since their scale was precomputed are clipped"],
    has_defect=_has_defect,
    edits=_edits,
)
