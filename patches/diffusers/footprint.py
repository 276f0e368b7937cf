"""diffusers' `get_memory_footprint` counts a stored weight as the floats that it poses as."""

from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.patches.transformers import footprint


def _edits() -> list[Edit]:
    return footprint.edits_for("diffusers.models.modeling_utils", "ModelMixin")


PATCH = Patch(
    name="diffusers-footprint",
    module="diffusers.models.modeling_utils",
    errors=footprint.PATCH.errors,
    report_url=None,
    has_defect=lambda: True,  # it goes by each parameter's dtype
    edits=_edits,
)
