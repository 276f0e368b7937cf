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

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        upstream, state = functools.partial(torch.nn.Module.__call__, layer, *args, **kwargs), package.state()
        if torch.compiler.is_compiling() or not (state.is_fp8_enabled() and state.get_fp8_recipe().delayed()):
            return upstream()
        is_replay = autograd.in_backward() or state.fp8_graph_capturing()
        if is_replay or engine.is_running() or not torch.is_grad_enabled():
            return upstream()
        state.is_first_fp8_module()  # so that the layer does not take the duty too
        return engine.updating_after_backward(upstream())

    return [Edit(package.module("pytorch.module.base").TransformerEngineBaseModule, "__call__", call, may_be_new=True)]


PATCH = Patch(
    name="te-first-layer",
    module="transformer_engine.pytorch",
    errors=["No error: gradients are zero under delayed scaling, if the first FP8 layer takes no part in the loss"],
    edits=_edits,
)
