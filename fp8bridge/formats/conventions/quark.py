"""AMD Quark's plain FP8."""

from collections.abc import Mapping
from typing import Any

from fp8bridge.formats.conventions import config_fields
from fp8bridge.formats.conventions.protocol import Convention, ScaleLayout, not_fp8
from fp8bridge.kernels.scaling import PER_ROW, PER_TENSOR, PER_TILE, WHOLE, Block


class Quark(Convention):
    methods = ("quark",)
    config_keys = (
        *("global_quant_config", "layer_quant_config", "layer_type_quant_config", "kv_cache_quant_config", "exclude"),
        *("algo_config", "export", "quant_mode", "softmax_quant_spec", "version"),
    )

    def layout(self, config: Mapping[str, Any], where: object) -> ScaleLayout:
        if any(each.get("name") in ("rotation", "quarot") for each in config_fields.tables(config, "algo_config")):
            raise not_fp8(f"{where} has rotated weights")
        by_layer = (
            each
            for key in ("layer_quant_config", "layer_type_quant_config")
            for each in config_fields.tables(config, key)
        )
        schemes = [
            each for each in (config_fields.table(config, "global_quant_config"), *by_layer) if each.get("weight")
        ]
        return ScaleLayout(
            tuple(_block(each["weight"], where) for each in schemes),
            is_packed=config_fields.table(config, "export").get("weight_format") != "fake_quantized",
            rounding_inputs=tuple(_block(each["weight"], where) for each in schemes if each.get("input_tensors")),
            has_fp8_cache=bool(config_fields.table(config, "export").get("kv_cache_group")),
        )


def _block(weight: Any, where: object) -> Block:
    dtype = weight.get("dtype") if isinstance(weight, Mapping) else "several formats in turn"
    if dtype not in ("fp8_e4m3", "fp8_e5m2"):
        raise not_fp8(f"{where} is quantized to {dtype}")
    if weight.get("qscheme") == "per_block":
        return config_fields.block(weight, "block_size") or PER_TILE
    if weight.get("qscheme") == "per_group":
        return 1, int(config_fields.number(weight, "group_size") or WHOLE)
    return PER_ROW if weight.get("qscheme") == "per_channel" else PER_TENSOR
