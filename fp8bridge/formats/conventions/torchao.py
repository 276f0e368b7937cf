"""torchao's tensors, which it flattens into safetensors and describes in the header."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fp8bridge.formats.conventions.protocol import USUAL_BLOCKS, Convention, ScaleLayout, Unpacked, not_fp8
from fp8bridge.kernels.scaling import PER_TILE, WHOLE, Block


class Torchao(Convention):
    methods = ("torchao",)
    config_keys = ("quant_type", "quant_type_kwargs", "include_input_output_embeddings", "untie_embedding_weights")

    def layout(self, config: Mapping[str, Any], where: object) -> ScaleLayout:
        is_dynamic = "Float8DynamicActivation" in str(config.get("quant_type"))
        return ScaleLayout(rounding_inputs=USUAL_BLOCKS if is_dynamic else ())

    def unpack(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Unpacked:
        found = {}
        for name in (name for name, text in header.items() if '"_tensor_data_names"' in text):
            about, (path, dot, leaf) = json.loads(header[name]), name.rpartition(".")
            sizes = about["_data"].get("block_size") if about["_type"] == "Float8Tensor" else None
            if not sizes or set(about["_tensor_data_names"]) != {"qdata", "scale"}:
                raise not_fp8(f"{name} in {where} is a {about['_type']}")
            codes, scale = (f"{path}{dot}_{leaf}_{part}" for part in ("qdata", "scale"))
            tensors |= {
                new: tensors.pop(old) for old, new in ((codes, name), (scale, f"{name}_scale")) if old in tensors
            }
            if name in tensors:
                found[name] = codes, _block(tuple(sizes[-2:]), tensors[name].shape[-2:])
        return found


def _block(sizes: Block, shape: Sequence[int]) -> Block:
    """Returns the block for a header's sizes, in which a whole dimension has no sign of its own."""
    if sizes == PER_TILE:
        return PER_TILE
    return tuple(WHOLE if extent in (size, -1) else extent for extent, size in zip(sizes, shape, strict=True))
