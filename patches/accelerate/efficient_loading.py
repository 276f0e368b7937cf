"""With `cpu_ram_efficient_loading`, rank 0 broadcasts an FP8 weight while the other ranks wait for floats."""

import types
from typing import Any

import torch
import torch.distributed as dist

from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8


def _has_defect() -> bool:
    from accelerate.utils import fsdp_utils

    return hasattr(fsdp_utils, "fsdp2_load_full_state_dict")


def _edits() -> list[Edit]:
    from accelerate.utils import fsdp_utils

    upstream = fsdp_utils.fsdp2_load_full_state_dict

    def load(accelerator: Any, model: Any, full: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        state, stored = model.state_dict(), {}
        for name in [name for name, each in state.items() if is_fp8(dtensors.local_part(each))]:
            whole, device = full[name], accelerator.device
            whole = whole.to(device) if dist.get_rank() == 0 else torch.empty_like(whole, device=device)
            dist.broadcast(whole, 0)
            shard = dtensors.shard_like(whole, state.pop(name))
            stored[name] = shard.to("cpu") if kwargs.get("cpu_offload") else shard
        if not stored:
            return upstream(accelerator, model, full, *args, **kwargs)
        the_rest = types.SimpleNamespace(
            state_dict=lambda: state,
            load_state_dict=lambda loaded, **options: model.load_state_dict({**loaded, **stored}, **options),
            get_submodule=model.get_submodule,
            get_parameter_or_buffer=getattr(model, "get_parameter_or_buffer", model.get_parameter),
        )
        upstream(accelerator, the_rest, {name: full[name] for name in state if name in full}, *args, **kwargs)
        return model

    return [Edit(fsdp_utils, "fsdp2_load_full_state_dict", load)]


PATCH = Patch(
    name="accelerate-efficient-loading",
    module="accelerate",
    errors=["No error: with FSDP2 and cpu_ram_efficient_loading, the ranks hang or abort in a broadcast"],
    has_defect=_has_defect,
    edits=_edits,
)
