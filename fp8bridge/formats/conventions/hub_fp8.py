"""The Hub's `fp8` and `mxfp8`, as DeepSeek, Qwen and Mistral publish them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from fp8bridge.engines import ENGINES
from fp8bridge.errors import Error
from fp8bridge.formats.conventions import config_fields
from fp8bridge.formats.conventions.protocol import Convention, ExportedLayer, ScaleLayout, Unpacked, method_of, not_fp8
from fp8bridge.kernels.scaling import PER_GROUP, PER_ROW, PER_TENSOR, PER_TILE, Block
from fp8bridge.tensor.recipes import StorageRecipe, name_of

_SHARD = re.compile(r"\.shard_\d+\.weight$")


class HubFp8(Convention):
    methods = ("fp8", "mxfp8")
    scales = ("scale", "qscale_weight")
    input_scales = ("activation_scale",)

    config_keys = (
        *("activation_scheme", "fmt", "weight_block_size", "modules_to_convert", "kv_cache_quant_algo"),
        "expert_dtype",
    )
    format = "fp8"
    scale_name = "weight_scale_inv"  # the codes are multiplied by it all the same
    written_blocks = (PER_TILE, PER_GROUP)

    def layout(self, config: Mapping[str, Any], where: object) -> ScaleLayout:
        if (experts := config.get("expert_dtype", "fp8")) not in ("fp8", "fp4"):
            raise not_fp8(f"{where} is quantized by {method_of(config)}, and has {experts} experts")
        if method_of(config) == "mxfp8":
            blocks: tuple[Block, ...] = (PER_GROUP,)
        else:
            size = config_fields.block(config, "weight_block_size")
            blocks = (size,) if size else (PER_TENSOR, PER_ROW, PER_TILE)
        return ScaleLayout(blocks, rounding_inputs=blocks, has_fp8_cache=config.get("kv_cache_quant_algo") == "FP8")

    def unpack(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Unpacked:
        """Gives each shard of a large embedding the one scale that the file has for all of them."""
        shards = {key: f"{key.rpartition('.shard_')[0]}.weight_scale" for key in filter(_SHARD.search, tensors)}
        scales = {name: tensors.pop(name) for name in set(shards.values()) & tensors.keys()}
        tensors |= {f"{key}_scale": scales[name] for key, name in shards.items() if name in scales}
        return {key: (key, PER_TENSOR) for key, name in shards.items() if name in scales}

    def cache_config(self, of_source: Mapping[str, Any]) -> dict[str, Any]:
        return {"kv_cache_quant_algo": "FP8"}

    def check(self, layers: Mapping[str, StorageRecipe]) -> None:
        for name, recipe in layers.items():
            if (block := recipe.weight.block) not in self.written_blocks or block != _block_of(layers):
                raise Error(
                    f"format='fp8' holds only 'blockwise' or only 'mxfp8', and {name} has {name_of(recipe)!r}. "
                    "Use format='compressed-tensors'."
                )

    def config(self, layers: Mapping[ExportedLayer, StorageRecipe], floats: Iterable[ExportedLayer]) -> dict[str, Any]:
        ignored, block = [name for each in floats for name in each.names], _block_of(layers)
        return {
            "quant_method": "mxfp8" if block == PER_GROUP else "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(block),
            **({"scale_fmt": "ue8m0"} if block == PER_GROUP else {}),
            **{engine.ignore_key: ignored for engine in ENGINES},
        }


def _block_of(layers: Mapping[Any, StorageRecipe]) -> Block:
    return next(iter(layers.values())).weight.block
