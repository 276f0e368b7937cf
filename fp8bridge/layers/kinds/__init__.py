"""The kinds of weight. A new one is a file here, and an entry in `KINDS`."""

from torch import nn

from fp8bridge.layers.kinds.convolution import CONVOLUTION
from fp8bridge.layers.kinds.embedding import EMBEDDING
from fp8bridge.layers.kinds.experts import EXPERTS, OWN_EXPERTS, TRANSPOSED_EXPERTS, Experts
from fp8bridge.layers.kinds.linear import LINEAR
from fp8bridge.layers.kinds.protocol import Kind
from fp8bridge.layers.kinds.transposed import TRANSPOSED_LINEAR
from fp8bridge.tensor.subclass import FUNCTIONS

__all__ = [
    "CONVOLUTION",
    "EMBEDDING",
    "KINDS",
    "LINEAR",
    "OWN_EXPERTS",
    "TRANSPOSED_LINEAR",
    "Experts",
    "Kind",
    "claimed",
    "of",
]

KINDS = (LINEAR, TRANSPOSED_LINEAR, CONVOLUTION, EMBEDDING, EXPERTS, TRANSPOSED_EXPERTS, OWN_EXPERTS)
FUNCTIONS.update({function: product for kind in KINDS for function, product in kind.products.items()})


def claimed(module: nn.Module) -> dict[str, Kind]:
    """The kind of each of a module's own weights, by the parameter's name."""
    return {name: kind for kind in KINDS for name in kind.parameters(module)}


def of(module: nn.Module, parameter: str = "weight") -> Kind | None:
    return claimed(module).get(parameter)
