"""`nn.Linear`, its subclasses, a backend's own layers, and what `include=` has named as a linear layer."""

from typing import Any

from torch import nn

from fp8bridge import records
from fp8bridge.functional import stored
from fp8bridge.layers.kinds.protocol import Kind


class _Linear(Kind):
    name = "linear"
    products = stored.PRODUCTS
    is_linear = is_default = True

    def parameters(self, module: nn.Module) -> tuple[str, ...]:
        record = records.of(module)
        return ("weight",) if isinstance(module, nn.Linear) or record.included_as == "linear" else record.linear_weights

    def declared_shape(self, module: Any, parameter: str) -> tuple[int, ...]:
        return module.out_features, module.in_features


LINEAR = _Linear()
