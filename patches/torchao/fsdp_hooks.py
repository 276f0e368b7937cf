"""`fully_shard` after `quantize_`: torchao's FP8 weights can be neither cut and padded, nor gathered as FP8."""

from types import MethodType
from typing import Any

from fp8bridge.parallel.fsdp.gather_stored import HOOKS
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8


def _lacking() -> list[Any]:
    from fp8bridge.adapters.torchao import weights

    return [cls for cls in weights.classes() if not all(hasattr(cls, name) for name in HOOKS)]


def _on_fp8_only(name: str) -> property:
    def hook(tensor: Any) -> MethodType:
        if not is_fp8(tensor):
            raise AttributeError(name)  # FSDP asks with hasattr
        return MethodType(HOOKS[name], tensor)

    return property(hook)


PATCH = Patch(
    name="torchao-fsdp-hooks",
    module="torchao",
    errors=[
        "dispatch: attempting to run unimplemented operator/function: func=<OpOverload(op='aten.split'",
        "dispatch: attempting to run unimplemented operator/function: func=<OpOverload(op='aten.new_zeros'",
    ],
    report_url="https://github.com/pytorch/ao/issues/1929",
    has_defect=lambda: bool(_lacking()),
    edits=lambda: [Edit(cls, name, _on_fp8_only(name), may_be_new=True) for cls in _lacking() for name in HOOKS],
)
