"""transformers 5 ignores `device_mesh=`, and refuses tensor parallelism that leaves ranks for the caller's FSDP."""

import copy
import importlib
from importlib.util import find_spec
from typing import Any

import torch.distributed as dist

from fp8bridge.patches.ledger import Edit, Patch

_MIXIN = "transformers.distributed.mixin"


def _has_defect() -> bool:
    return bool(find_spec("transformers.distributed") and find_spec(_MIXIN)) and hasattr(
        importlib.import_module(_MIXIN), "initialize_distributed_mesh"
    )


def _edits() -> list[Edit]:
    mixin = importlib.import_module(_MIXIN)
    upstream = mixin.initialize_distributed_mesh

    def initialize(config: Any) -> Any:
        world = dist.get_world_size() if dist.is_initialized() else config.tp_size
        if config.dp_size * config.pp_size == 1 and world > config.tp_size > 1 and world % config.tp_size == 0:
            config = copy.copy(config)  # only the mesh gets the other ranks: transformers must not shard over them
            config.dp_replicate_size = world // config.tp_size
        return upstream(config)

    return [Edit(mixin, "initialize_distributed_mesh", initialize)]


PATCH = Patch(
    name="transformers-tp-mesh",
    module="transformers.modeling_utils",
    errors=["The parallel mesh requires … processes, but world_size is …"],
    has_defect=_has_defect,
    edits=_edits,
)
