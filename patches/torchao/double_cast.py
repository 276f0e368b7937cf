"""torchao 0.6 misses a gathered FP8 weight inside a DTensor, and tries to scale it again."""

from typing import Any

from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from torchao.float8 import float8_linear

    can_tell = hasattr(float8_linear, "tensor_already_casted_to_fp8")
    return hasattr(float8_linear.Float8Linear, "get_weight_scale") and not can_tell


def _edits() -> list[Edit]:
    from torchao.float8.float8_linear import Float8Linear
    from torchao.float8.float8_tensor import tensor_already_casted_to_fp8

    upstream_scale, upstream_cast = Float8Linear.get_weight_scale, Float8Linear.cast_weight_to_float8_t

    def get_weight_scale(self: Any, weight: Any) -> Any:
        return None if tensor_already_casted_to_fp8(weight) else upstream_scale(self, weight)

    def cast_weight_to_float8_t(self: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        return weight.t() if tensor_already_casted_to_fp8(weight) else upstream_cast(self, weight, *args, **kwargs)

    return [Edit(Float8Linear, method.__name__, method) for method in (get_weight_scale, cast_weight_to_float8_t)]


PATCH = Patch(
    name="torchao-double-cast",
    module="torchao",
    errors=["attempting to run aten.abs.default, this is not supported"],
    has_defect=_has_defect,
    edits=_edits,
)
