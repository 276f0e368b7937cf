"""FSDP2 pads each shard in a buffer from `new_zeros`, which for an FP8 weight is a float tensor.

Here those calls are marked, and fp8bridge's own tensor gets FSDP's all-gather hooks.
"""

import importlib
from typing import Any

from fp8bridge._torch import fsdp
from fp8bridge.errors import Error
from fp8bridge.parallel import dtensors
from fp8bridge.parallel.fsdp.gather_stored import HOOKS
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor import padding
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.wrappers import is_fp8


def _edits() -> list[Edit]:
    record_class = importlib.import_module(fsdp.RECORD_MODULE).FSDPParam
    upstream_shard, upstream_reset = record_class._init_sharded_param, record_class.reset_sharded_param

    def shard(record: Any, parameter: Any, *args: Any, **kwargs: Any) -> None:
        with padding.by_fsdp():
            upstream_shard(record, parameter, *args, **kwargs)
        if is_fp8(dtensors.local_part(parameter)) and not is_fp8(fsdp.shard(record)):
            raise Error("FSDP turned an FP8 weight into floats. `fp8bridge doctor` shows the versions that are tested.")

    def reset(record: Any, *args: Any, **kwargs: Any) -> None:
        with padding.by_fsdp():
            upstream_reset(record, *args, **kwargs)

    edits = [Edit(record_class, "_init_sharded_param", shard), Edit(record_class, "reset_sharded_param", reset)]
    return edits + [Edit(Fp8Tensor, name, hook, may_be_new=True) for name, hook in HOOKS.items()]


PATCH = Patch(
    name="torch-fsdp-stored",
    module=fsdp.RECORD_MODULE,
    errors=["No error: under FSDP2, weights that are stored in FP8 turn into floats"],
    edits=_edits,
)
