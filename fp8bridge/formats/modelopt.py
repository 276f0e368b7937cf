"""NVIDIA ModelOpt's exports."""

from collections.abc import Mapping
from typing import Any

from fp8bridge.formats.convention import Convention, Layout, not_fp8
from fp8bridge.kernels.formats import (
    PER_GROUP,
    PER_ROW,
    PER_TENSOR,
    PER_TILE,
)

_BLOCKS = {"FP8": PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": PER_ROW, "FP8_PB_WO": PER_TILE, "MXFP8": PER_GROUP}


class Modelopt(Convention):
    methods = ("modelopt",)
    sidecar = "hf_quant_config.json"
    scales = ("weight_quantizer._scale",)  # in the state dict of a layer that mtq.compress has packed

    def detects(self, config: Mapping[str, Any]) -> bool:
        return bool(_algorithms(config))

    def layout(self, config: Mapping[str, Any], where: object) -> Layout:
        if others := _algorithms(config) - _BLOCKS.keys():
            raise not_fp8(f"{where} is quantized to {min(others)}")
        return Layout(tuple(_BLOCKS[each] for each in sorted(_algorithms(config))))


def _algorithms(config: Mapping[str, Any]) -> set[str]:
    """From either of its files."""
    config = config.get("quantization", config)
    if config.get("quant_algo") == "MIXED_PRECISION":
        return {each["quant_algo"] for each in config.get("quantized_layers", {}).values()}
    return set(filter(None, [config.get("quant_algo")]))
