"""`accelerate config` writes two of Transformer Engine's settings under names that Accelerate does not read."""

import os
from typing import Any

from fp8bridge.patches.ledger import Edit, Patch

# For each field: the variable that the file's key becomes, the one that is read, and the launcher's default for that.
_FIELDS: dict[str, tuple[str, str, Any]] = {
    "amax_history_len": ("ACCELERATE_FP8_AMAX_HISTORY_LENGTH", "ACCELERATE_FP8_AMAX_HISTORY_LEN", 1024),
    "amax_compute_algo": ("ACCELERATE_FP8_AMAX_COMPUTE_ALGORITHM", "ACCELERATE_FP8_AMAX_COMPUTE_ALGO", "most_recent"),
}


def _has_defect() -> bool:
    from accelerate import utils

    # A setting's variable is named after its field.
    return all(hasattr(getattr(utils, "TERecipeKwargs", None), field) for field in _FIELDS)


def _edits() -> list[Edit]:
    from accelerate.utils import TERecipeKwargs

    upstream = TERecipeKwargs.__post_init__

    def read_environment(handler: Any) -> None:
        for field, (written, read, default) in _FIELDS.items():
            is_given = getattr(handler, field) is not None or os.environ.get(read, str(default)) != str(default)
            if written in os.environ and not is_given:
                setattr(handler, field, type(default)(os.environ[written]))
        upstream(handler)

    return [Edit(TERecipeKwargs, "__post_init__", read_environment)]


PATCH = Patch(
    name="accelerate-te-config-file",
    module="accelerate",
    errors=["No error: amax_history_length and amax_compute_algorithm in a config file are ignored"],
    has_defect=_has_defect,
    edits=_edits,
)
