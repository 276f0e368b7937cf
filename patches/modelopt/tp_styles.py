"""torch's parallel styles take a quantizer for a layer, and a masked weight for the parameter."""

import contextlib
from typing import Any

from fp8bridge._torch.modules import own_children
from fp8bridge.patches.ledger import Edit, Patch


def _edits() -> list[Edit]:
    from modelopt.torch.opt.dynamic import DynamicModule
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

    from fp8bridge.adapters.modelopt import masks

    def on_the_bare_layer(upstream: Any) -> Any:
        def apply(style: Any, module: Any, mesh: Any) -> Any:
            if not isinstance(module, DynamicModule):
                return upstream(style, module, mesh)
            if isinstance(style, RowwiseParallel) and masks.of(module) is not None:
                masks.check_columns("A sparse layer", module.in_features, mesh.size())
            with contextlib.ExitStack() as stack:
                stack.enter_context(module.reset_dynamic_attributes())
                stack.callback(own_children(module).update, dict(own_children(module)))
                own_children(module).clear()
                return upstream(style, module, mesh)

        return apply

    return [
        Edit(cls, "_apply", on_the_bare_layer(cls._apply))
        for cls in (ColwiseParallel, RowwiseParallel, SequenceParallel)
    ]


PATCH = Patch(
    name="modelopt-tp-styles",
    module="modelopt.torch.opt",
    errors=[
        "'TensorQuantizer' object has no attribute 'weight'",
        "`distribute_tensor` should be used to distribute leaf tensors! but found non-leaf tensor",
    ],
    edits=_edits,
)
