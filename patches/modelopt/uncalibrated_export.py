"""ModelOpt's exporter writes fixed scales. For a model that has none, it fails halfway, with a missing attribute."""

from typing import Any

from fp8bridge.errors import Error
from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.export import unified_export_hf

    return hasattr(unified_export_hf, "_prepare_model_for_export")


def _edits() -> list[Edit]:
    from modelopt.torch.export import unified_export_hf

    from fp8bridge.adapters.modelopt import quantizers

    upstream = unified_export_hf._prepare_model_for_export

    def prepare_model(model: Any, *args: Any, **kwargs: Any) -> Any:
        for name, module in model.named_modules():
            is_fixed = quantizers.rounds_weight(module) and quantizers.recipe_of(module) == "tensorwise"
            # It finds the scales of stacked experts by itself.
            if is_fixed and hasattr(module, "weight_quantizer") and not hasattr(module.weight_quantizer, "_amax"):
                raise Error(
                    f"ModelOpt's exporter needs calibration, and {name} has no scales. "
                    "Pass calibration= to prepare, or use fp8bridge.export, which needs none."
                )
        return upstream(model, *args, **kwargs)

    return [Edit(unified_export_hf, "_prepare_model_for_export", prepare_model)]


PATCH = Patch(
    name="modelopt-uncalibrated-export",
    module="modelopt.torch.export",
    errors=["'TensorQuantizer' object has no attribute '_amax'"],
    has_defect=_has_defect,
    edits=_edits,
)
