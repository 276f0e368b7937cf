"""`Float8Tensor` has no all-gather hooks, so FSDP2 takes it for a float tensor."""

from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.scaled import gathering

_HOOKS = ("fsdp_pre_all_gather", "fsdp_post_all_gather")


def _has_defect() -> bool:
    from torchao.quantization import Float8Tensor

    return not hasattr(Float8Tensor, _HOOKS[0])


def _edits() -> list[Edit]:
    from torchao.quantization import Float8Tensor

    return [Edit(Float8Tensor, name, getattr(gathering, name)) for name in _HOOKS]


PATCH = Patch(
    name="torchao-fsdp-hooks",
    package="torchao",
    error="attempting to run unimplemented operator/function: func=<OpOverload(op='aten.new_zeros'",
    report_url="https://github.com/pytorch/ao/issues/1929",
    has_defect=_has_defect,
    edits=_edits,
)
