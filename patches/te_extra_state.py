"""Transformer Engine pickles the scales of delayed scaling, and refuses to load any pickle, its own included.

With this patch it loads one that holds nothing but tensors and its own recipe. It still refuses any other.
"""

import importlib
from typing import Any

from fp8bridge._torch.pickles import holds_only_data
from fp8bridge.patches.ledger import Edit, Patch

_GUARD = "should_load_extra_state_pickle"


def _base() -> Any:
    return importlib.import_module("transformer_engine.pytorch.module.base")


def _edits() -> list[Edit]:
    upstream, recipes = getattr(_base(), _GUARD), importlib.import_module("transformer_engine.common.recipe")

    def should_load(data: bytes, context: str) -> Any:
        try:
            return upstream(data, context)
        except RuntimeError:
            if holds_only_data(data, recipes):
                return True
            raise

    return [Edit(_base(), _GUARD, should_load)]


PATCH = Patch(
    name="te-extra-state",
    module="transformer_engine.pytorch",
    errors=["Refusing to load pickled Transformer Engine extra state for …"],
    has_defect=lambda: hasattr(_base(), _GUARD),
    edits=_edits,
)
