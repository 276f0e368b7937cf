"""`Trainer` takes a model whose stored weights are frozen, and trains the few float ones without a word."""

import functools
from typing import Any

from fp8bridge.errors import warn
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8


def _has_adapter(model: Any) -> bool:
    is_peft = any("peft_config" in vars(each) or "_peft_config" in vars(each) for each in model.modules())
    return is_peft or any("lora" in name.lower() for name, _ in model.named_parameters())


def _edits() -> list[Edit]:
    from transformers.trainer import Trainer

    upstream = Trainer.train

    @functools.wraps(upstream)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        weights = list(trainer.model.parameters())
        if any(is_fp8(dtensors.local_part(each)) for each in weights) and not _has_adapter(trainer.model):
            share = sum(each.numel() for each in weights if each.requires_grad) / sum(each.numel() for each in weights)
            warn(
                "Weights that are stored in FP8 are frozen, and the model has no adapter. Only norms, embeddings and "
                f"other float layers will train ({share:.0%} of the parameters). Attach LoRA, or use mode='train'."
            )
        return upstream(trainer, *args, **kwargs)

    return [Edit(Trainer, "train", train)]


PATCH = Patch(
    name="transformers-frozen-training",
    module="transformers.trainer",
    errors=["No error: Trainer on a stored model with no adapter trains only norms and embeddings"],
    has_defect=lambda: True,  # it knows only the models that its own quantizers have loaded
    edits=_edits,
)
