"""ModelOpt finds the layers to prune by their `forward`, and a quantized layer has another."""

from typing import Any

from torch import nn

from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.quantization.mode import QuantizeModeDescriptor

    from fp8bridge.adapters.modelopt import masks

    mode = QuantizeModeDescriptor()
    if "sparse_magnitude" not in (mode.next_modes or ["sparse_magnitude"]):
        return False  # it refuses that order, clearly
    return "_get_registered_nn_class" not in vars(masks.upstream("module").SpDMRegistry)


def _edits() -> list[Edit]:
    from fp8bridge.adapters.modelopt import masks

    module = masks.upstream("module")
    upstream = module.SpDMRegistry._get_registered_nn_class

    def registered(cls: type) -> Any:
        if any(base.__name__ == "QuantLinearConvBase" for base in cls.__mro__) and not issubclass(
            cls, module.SparseModule
        ):
            return next((base for base in (nn.Linear, nn.Conv2d) if issubclass(cls, base)), None)
        return upstream(cls)

    return [Edit(module.SpDMRegistry, "_get_registered_nn_class", registered)]


PATCH = Patch(
    name="modelopt-sparse-after-fp8",
    module="modelopt.torch.sparsity",
    errors=["No error: mts.sparsify after mtq.quantize prunes nothing"],
    has_defect=_has_defect,
    edits=_edits,
)
