"""NVIDIA ModelOpt's exports."""

from collections.abc import Mapping
from typing import Any

from fp8bridge.formats.conventions import config_fields
from fp8bridge.formats.conventions.protocol import Convention, ScaleLayout, not_fp8
from fp8bridge.kernels.scaling import PER_GROUP, PER_ROW, PER_TENSOR, PER_TILE

_BLOCKS = {"FP8": PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": PER_ROW, "FP8_PB_WO": PER_TILE, "MXFP8": PER_GROUP}


class Modelopt(Convention):
    methods = ("modelopt",)
    sidecar = "hf_quant_config.json"
    scales = ("weight_quantizer._scale",)  # in the state dict of a layer that mtq.compress has packed
    config_keys = (
        *("quantization", "quant_algo", "quantized_layers", "config_groups", "ignore", "exclude_modules", "group_size"),
        *("producer", "kv_cache_scheme", "kv_cache_quant_algo"),
    )

    def detects(self, config: Mapping[str, Any]) -> bool:
        return bool(_algorithms(config))

    def layout(self, config: Mapping[str, Any], where: object) -> ScaleLayout:
        if others := _algorithms(config) - _BLOCKS.keys():
            raise not_fp8(f"{where} is quantized to {min(others)}")
        blocks = tuple(_BLOCKS[each] for each in sorted(_algorithms(config)))
        cache = _options(config).get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
        return ScaleLayout(
            blocks,
            rounding_inputs=tuple(each for each in blocks if each != _BLOCKS["FP8_PB_WO"]),
            has_fp8_cache=cache.get("num_bits") == 8 if isinstance(cache, Mapping) else cache == "FP8",
        )


def _options(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the options of a config that came from config.json or from hf_quant_config.json."""
    return config_fields.table(config, "quantization") or config


def _algorithms(config: Mapping[str, Any]) -> set[str]:
    options = _options(config)
    is_mixed = options.get("quant_algo") == "MIXED_PRECISION"
    parts = config_fields.tables(options, "quantized_layers") if is_mixed else [options]
    return {name for each in parts if (name := config_fields.text(each, "quant_algo"))}
