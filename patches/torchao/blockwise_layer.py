"""`Float8BlockwiseLinear` refuses any device but sm90, a bias, and sizes that 128 does not divide.

One that is built with a bias ignores it. With this patch it runs on our kernels wherever its own cannot.
"""

import functools
from typing import Any

from torch import Tensor, nn

from fp8bridge.parallel import dtensors, sharded
from fp8bridge.patches.ledger import Edit, Patch

_MODULE = "torchao.prototype.blockwise_fp8_training.linear"


def _edits() -> list[Edit]:
    from fp8bridge.adapters.torchao import block_training

    module = block_training.upstream()
    cls, upstream = module.Float8BlockwiseLinear, module.Float8BlockwiseLinear.forward

    def from_float(cls: Any, plain: nn.Linear) -> Any:
        layer = cls(plain.in_features, plain.out_features, bias=False, device="meta")
        layer.weight, layer.bias = plain.weight, plain.bias
        return layer

    def forward(layer: Any, x: Tensor) -> Any:
        if dtensors.is_sharded(layer.weight):
            return sharded.linear(functools.partial(block_training.linear, layer), x, layer.weight, layer.bias)
        return block_training.linear(layer, x, layer.weight, layer.bias, None)

    return [
        Edit(module, "is_sm_at_least_90", lambda: True),
        Edit(cls, "from_float", classmethod(from_float)),
        Edit(cls, "forward", functools.wraps(upstream)(forward)),
    ]


PATCH = Patch(name="torchao-blockwise-layer", module=_MODULE, errors=["Only support SM90", "unsupported"], edits=_edits)
