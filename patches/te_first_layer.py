"""Delayed scaling updates its gradient scales in the backward of the forward's first FP8 layer, which may have none.

The scales then stay at one, and small gradients round to zero. With this patch, any layer's backward updates them.
"""

import functools
from typing import Any

import torch

from fp8bridge._torch import autograd
from fp8bridge.patches.ledger import Edit, Patch


def _edits() -> list[Edit]:
    from fp8bridge.adapters.te import engine, package

    def updating(upstream: Any) -> Any:
        @functools.wraps(upstream)
        def forward(*args: Any, **kwargs: Any) -> Any:
            state = package.state()
            is_delayed = state.is_fp8_enabled() and state.get_fp8_recipe().delayed()
            is_replay = autograd.in_backward() or state.fp8_graph_capturing()
            if not is_delayed or is_replay or engine.is_running() or not torch.is_grad_enabled():
                return upstream(*args, **kwargs)
            state.is_first_fp8_module()  # so that the layer does not take the duty too
            return engine.updating_after_backward(upstream(*args, **kwargs))

        return forward

    classes = (
        getattr(package.module(), name) for name in ("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear")
    )
    return [Edit(cls, "forward", updating(cls.forward)) for cls in classes]


PATCH = Patch(
    name="te-first-layer",
    module="transformer_engine.pytorch",
    errors=["No error: gradients are zero under delayed scaling, if the first FP8 layer takes no part in the loss"],
    edits=_edits,
)
