"""AMD Quark's plain FP8."""

from collections.abc import Mapping
from typing import Any

from fp8bridge.formats.convention import Convention, Layout, not_fp8
from fp8bridge.kernels.formats import PER_ROW, PER_TENSOR, Block


class Quark(Convention):
    methods = ("quark",)
    markers = ("prob_output_scale",)  # of attention, which stays float here

    def layout(self, config: Mapping[str, Any], where: object) -> Layout:
        if any(each.get("name") in ("rotation", "quarot") for each in config.get("algo_config") or ()):
            raise not_fp8(f"{where} has rotated weights")
        by_layer = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
        schemes = [config.get("global_quant_config") or {}, *(each for table in by_layer for each in table.values())]
        is_packed = (config.get("export") or {}).get("weight_format") != "fake_quantized"
        return Layout(tuple(_block(each["weight"], where) for each in schemes if each.get("weight")), True, is_packed)


def _block(weight: Any, where: object) -> Block:
    dtype = weight.get("dtype") if isinstance(weight, Mapping) else "several formats in turn"
    if dtype not in ("fp8_e4m3", "fp8_e5m2"):
        raise not_fp8(f"{where} is quantized to {dtype}")
    if weight.get("qscheme") == "per_block":
        return tuple(weight["block_size"])
    if weight.get("qscheme") == "per_group":
        return 1, weight["group_size"]
    return PER_ROW if weight.get("qscheme") == "per_channel" else PER_TENSOR
