"""`Trainer` takes a model whose FP8 weights are frozen, and trains the few float ones without a word.

A model that transformers has loaded from an FP8 folder becomes a plain float one, and trains whole. One that was stored
on purpose stays so, with a warning.
"""

import functools
import inspect
from typing import Any

from torch import nn

from fp8bridge.errors import warn
from fp8bridge.formats.read import adoption
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.planning.state import has_adapter
from fp8bridge.tensor.wrappers import is_fp8


def _expand(model: nn.Module, optimizer: Any) -> None:
    """The caller's own optimizer gets the new weights in place of the old."""
    names = {each: name for name, each in model.named_parameters()}
    adoption.expand(model)
    now = dict(model.named_parameters())
    for group in getattr(optimizer, "param_groups", ()):
        group["params"][:] = [now.get(names.get(each, ""), each) for each in group["params"]]


def _edits() -> list[Edit]:
    from transformers.trainer import Trainer

    upstream_init, upstream_build, upstream = Trainer.__init__, Trainer.call_model_init, Trainer.train

    @functools.wraps(upstream_build)
    def build(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_adapter(model := upstream_build(trainer, *args, **kwargs)):
            adoption.expand(model)
        return model

    @functools.wraps(upstream_init)
    def initialize(trainer: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(upstream_init).bind(trainer, *args, **kwargs).arguments
        model = given.get("model")
        if isinstance(model, nn.Module) and given.get("train_dataset") is not None and not has_adapter(model):
            _expand(model, given.get("optimizers", [None])[0])
        upstream_init(trainer, *args, **kwargs)

    @functools.wraps(upstream)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        weights = list(trainer.model.parameters())
        if any(is_fp8(dtensors.local_part(each)) for each in weights) and not has_adapter(trainer.model):
            share = sum(each.numel() for each in weights if each.requires_grad) / sum(each.numel() for each in weights)
            warn(
                "Weights that are stored in FP8 are frozen, and the model has no adapter. Only norms, embeddings and "
                f"other float layers will train ({share:.0%} of the parameters). Attach LoRA, or use mode='train'."
            )
        return upstream(trainer, *args, **kwargs)

    return [
        Edit(Trainer, "__init__", initialize),
        Edit(Trainer, "call_model_init", build),
        Edit(Trainer, "train", train),
    ]


PATCH = Patch(
    name="transformers-frozen-training",
    module="transformers.trainer",
    errors=["No error: Trainer on a stored model with no adapter trains only norms and embeddings"],
    edits=_edits,
)
