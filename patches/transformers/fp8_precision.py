"""`TrainingArguments` drops Accelerate's `mixed_precision: fp8` if `bf16` is set, and under DeepSpeed fails if not.

FP8 training runs in bf16 around its matmuls, so the two agree.
"""

import functools
import os
from typing import Any

from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from transformers import TrainingArguments

    # While it had that field, it kept the precision in the environment, and not in an attribute.
    return not hasattr(TrainingArguments, "half_precision_backend")


def _edits() -> list[Edit]:
    from transformers import TrainingArguments

    upstream = TrainingArguments.__post_init__

    @functools.wraps(upstream)
    def settle(arguments: Any) -> None:
        upstream(arguments)
        if os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp8" and not arguments.fp16:
            arguments.mixed_precision = "fp8"
            arguments.bf16 = arguments.bf16 or (arguments.deepspeed_plugin is not None and not arguments.deepspeed)

    return [Edit(TrainingArguments, "__post_init__", settle)]


PATCH = Patch(
    name="transformers-fp8-precision",
    module="transformers.training_args",
    errors=[
        "No error: with bf16=True, which is TRL's default, Trainer trains without FP8",
        "ds bf16.enabled=True vs hf bf16|bf16_full_eval=False",
    ],
    has_defect=_has_defect,
    edits=_edits,
)
