"""`torch.distributed.checkpoint` copies a stored weight's values, and leaves its static input scale behind.

The recipes go into the planner's own part of the metadata, so that every rank reads them and no key is added.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor import recipes
from fp8bridge.tensor.native import Fp8Tensor


def _rounding_inputs(state: Mapping[str, Any]) -> Iterator[tuple[str, Fp8Tensor]]:
    """Yields the stored weights that round their inputs, each after the key of its note."""
    for key, each in state.items():
        if type(local := dtensors.local_part(each)) is Fp8Tensor and local.recipe.activation:
            yield f"{key}:recipe", local


def _edits() -> list[Edit]:
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner

    plan_save, plan_load = DefaultSavePlanner.create_local_plan, DefaultLoadPlanner.create_local_plan

    def noting(planner: Any) -> Any:
        for key, weight in _rounding_inputs(planner.state_dict):
            planner.mappings[key] = recipes.to_tuples(weight.recipe)
        return plan_save(planner)

    def following(planner: Any) -> Any:
        plan, notes = plan_load(planner), planner.metadata.planner_data or {}
        for key, weight in _rounding_inputs(planner.state_dict):
            if key in notes:
                weight.recipe = weight.recipe.following(recipes.from_tuples(notes[key]))
        return plan

    return [
        Edit(DefaultSavePlanner, "create_local_plan", noting),
        Edit(DefaultLoadPlanner, "create_local_plan", following),
    ]


PATCH = Patch(
    name="torch-dcp-input-scales",
    module="torch.distributed.checkpoint",
    errors=["No error: after dcp.load, a calibrated model's layers have no static input scales, or their earlier ones"],
    edits=_edits,
)
