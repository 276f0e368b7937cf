"""`dcp_to_torch_save` turns a stored weight into floats, and so would lose its static input scale.

A checkpoint gets each such scale as a tensor of its own too, which `load_state_dict` puts back into the weight.
"""

from typing import Any

import torch

from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning import static_scales


def _edits() -> list[Edit]:
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    upstream, upstream_read = DefaultSavePlanner.create_local_plan, FileSystemReader.read_data

    def plan_with_scales(planner: Any) -> Any:
        scales = {key: scale for key, each in planner.state_dict.items() if (scale := static_scales.scale_of(each))}
        planner.state_dict = dict(planner.state_dict)  # it may be the caller's own
        for key, scale in scales.items():
            planner.state_dict[f"{key}_input_scale"] = torch.tensor([scale], dtype=torch.float32, device="cpu")
            if key in planner.mappings:
                *outer, last = planner.mappings[key]
                planner.mappings[f"{key}_input_scale"] = (*outer, f"{last}_input_scale")
        return upstream(planner)

    def read(*args: Any, **kwargs: Any) -> Any:
        (done := upstream_read(*args, **kwargs)).wait()
        static_scales.after_load_in_place()
        return done

    return [Edit(DefaultSavePlanner, "create_local_plan", plan_with_scales), Edit(FileSystemReader, "read_data", read)]


PATCH = Patch(
    name="torch-dcp-input-scales",
    module="torch.distributed.checkpoint",
    errors=["No error: after dcp_to_torch_save, a calibrated model's layers have no static input scales"],
    edits=_edits,
)
