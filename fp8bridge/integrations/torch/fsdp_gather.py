"""FSDP2 gathers a training weight in FP8 only if it is a tensor subclass, which optimizers and loaders trip over."""

from importlib.util import find_spec
from typing import Any

from fp8bridge._torch import fsdp
from fp8bridge.parallel.fsdp import gather_training
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    return find_spec("torch.distributed.fsdp._fully_shard") is not None  # from torch 2.6 on


def _edits() -> list[Edit]:
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    upstream = FSDPState._root_pre_forward

    def root_pre_forward(state: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = upstream(state, *args, **kwargs)
        if fsdp.is_in_forward(state):
            gather_training.begin_forward(state)
        return inputs

    return [Edit(FSDPState, "_root_pre_forward", root_pre_forward)]


PATCH = Patch(
    name="torch-fsdp-fp8-gather",
    module="torch.distributed.fsdp",
    errors=["No error: FSDP2 gathers the weights of a prepared model as floats"],
    has_defect=_has_defect,
    edits=_edits,
)
