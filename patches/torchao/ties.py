"""Converting for FP8 all-gather wraps each weight in a new parameter, which unties a tied one.

A tied weight stays as it was: it is gathered in float, as its other owners need it, and cast afterwards.
"""

from typing import Any

from torch import nn

from fp8bridge import ties
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from torchao.float8 import Float8LinearConfig, float8_linear_utils

    model = nn.Sequential(*(nn.Linear(16, 16, device="meta") for _ in range(2)))
    model[1].weight = model[0].weight
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    float8_linear_utils.swap_linear_layers(
        model, lambda layer: float8_linear_utils.Float8Linear.from_float(layer, config)
    )
    return model[1].weight is not model[0].weight


def _edits() -> list[Edit]:
    from torchao.float8 import float8_linear_utils

    upstream = float8_linear_utils.swap_linear_layers

    def swap_linear_layers(module: nn.Module, from_float_func: Any, *args: Any, **kwargs: Any) -> Any:
        holders = ties.holders(module)

        def keeping_ties(layer: nn.Linear) -> Any:
            converted = from_float_func(layer)
            if len(holders.get(id(layer.weight), ())) > 1 and hasattr(converted.weight, "fsdp_pre_all_gather"):
                converted.weight = layer.weight
            return converted

        return upstream(module, keeping_ties, *args, **kwargs)

    return [Edit(float8_linear_utils, "swap_linear_layers", swap_linear_layers)]


PATCH = Patch(
    name="torchao-ties",
    module="torchao",
    errors=["No error: enable_fsdp_float8_all_gather unties tied weights"],
    has_defect=_has_defect,
    edits=_edits,
)
