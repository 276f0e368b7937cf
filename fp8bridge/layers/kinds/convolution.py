"""Convolutions of one to three dimensions: plain, grouped or transposed."""

from typing import Any

import torch
from torch import nn

from fp8bridge._torch.modules import Convolution
from fp8bridge.functional.dequantizing import with_frozen_weight
from fp8bridge.kernels.protocol import DEQUANTIZING
from fp8bridge.layers.kinds.protocol import Kind

_FUNCTIONS = [getattr(torch, f"{name}{dims}d") for name in ("conv", "conv_transpose") for dims in (1, 2, 3)]
_PRODUCTS = {function: with_frozen_weight(function, autocasts=True) for function in _FUNCTIONS}


class _Convolution(Kind):
    name = "convolution"
    products = _PRODUCTS
    shardable_dims = (0,)
    kernel = DEQUANTIZING

    def parameters(self, module: nn.Module) -> tuple[str, ...]:
        return ("weight",) if isinstance(module, Convolution) else ()

    def declared_shape(self, module: Any, parameter: str) -> tuple[int, ...]:
        first, second = (module.out_channels, module.in_channels)[:: -1 if module.transposed else 1]
        return first, second // module.groups, *module.kernel_size


CONVOLUTION = _Convolution()
