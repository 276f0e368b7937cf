"""What the backends' own FP8 files call things. Reading them needs none of their packages."""

import json
from collections.abc import Mapping
from typing import Any

from fp8bridge.kernels.formats import PER_GROUP, PER_ROW, PER_TENSOR, PER_TILE, Block

# The name in a config's quant_method, and the blocks that each of its algorithms scales weights by.
BY_ALGORITHM = "modelopt"
ALGORITHMS = {"FP8": PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": PER_ROW, "FP8_PB_WO": PER_TILE, "MXFP8": PER_GROUP}
SIDECAR = "hf_quant_config.json"  # older exports have nothing in config.json

BY_HEADER = "torchao"
COMPRESSED_SCALE = "weight_quantizer._scale"  # in the state dict of a layer that mtq.compress has packed
LOADER_TRACES = ("hf_quantizer", "quantization_method", "is_quantized")  # what from_pretrained notes on a model


def algorithms(config: Mapping[str, Any]) -> set[str]:
    """Of a ModelOpt config, in either of its files."""
    config = config.get("quantization", config)
    if config.get("quant_algo") == "MIXED_PRECISION":
        return {each["quant_algo"] for each in config.get("quantized_layers", {}).values()}
    return set(filter(None, [config.get("quant_algo")]))


def flattened_tensors(header: Mapping[str, str]) -> dict[str, tuple[str, dict[str, str], Block | None]]:
    """For each of torchao's tensors in a safetensors header: its class, the key of each part, and its block."""
    found = {}
    for name, text in header.items():
        if '"_tensor_data_names"' in text:
            about, (path, dot, leaf) = json.loads(text), name.rpartition(".")
            keys = {part: f"{path}{dot}_{leaf}_{part}" for part in about["_tensor_data_names"]}
            sizes = about["_data"].get("block_size") if about["_type"] == "Float8Tensor" else None
            found[name] = about["_type"], keys, sizes and (sizes[-2], sizes[-1])
    return found
