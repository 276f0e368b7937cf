"""`compressed-tensors`, which llm-compressor writes."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fp8bridge.engines import ENGINES
from fp8bridge.errors import Error
from fp8bridge.formats.convention import Convention, Layer, Layout, not_fp8
from fp8bridge.kernels.formats import BLOCK_WIDTH, E8M0, MX_WIDTH, PER_GROUP, PER_ROW, PER_TENSOR, PER_TILE, WHOLE
from fp8bridge.tensor.recipes import StorageRecipe, name_of


class CompressedTensors(Convention):
    methods = ("compressed-tensors",)

    format = "compressed-tensors"
    written_blocks = (PER_TENSOR, PER_ROW, PER_TILE, PER_GROUP)

    def layout(self, config: Mapping[str, Any], where: object) -> Layout:
        if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise not_fp8(f"{where} has a transform_config or a sparsity_config, which change its weights")
        found = []
        for weights in filter(None, (each.get("weights") for each in (config.get("config_groups") or {}).values())):
            if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
                raise not_fp8(f"{where} is quantized to {weights.get('type')}{weights.get('num_bits')}")
            if size := weights.get("block_structure"):
                height, width = map(int, size.split("x") if isinstance(size, str) else size)
            else:
                height, width = int(weights.get("strategy") not in ("tensor", None)), weights.get("group_size") or WHOLE
            found.append((height, max(width, WHOLE)))
        is_packed = config.get("quantization_status", "compressed") == "compressed"
        return Layout(tuple(found), is_packed=is_packed)

    def config(self, layers: Mapping[Layer, StorageRecipe], floats: Iterable[Layer]) -> dict[str, Any]:
        try:
            from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
        except ImportError as error:
            raise Error(f"This format needs compressed-tensors ({error}). Install fp8bridge[export].") from error

        def fp8(strategy: str, **options: Any) -> Any:
            return QuantizationArgs(num_bits=8, type="float", strategy=strategy, **options)

        members: dict[StorageRecipe, list[str]] = collections.defaultdict(list)
        for layer, served in layers.items():
            members[served] += _patterns(layer)
        groups = {}
        for index, (served, names) in enumerate(members.items()):
            weights = {
                PER_TENSOR: fp8("tensor"),
                PER_ROW: fp8("channel"),
                PER_TILE: fp8("block", block_structure=list(PER_TILE)),
                PER_GROUP: fp8("group", group_size=MX_WIDTH, scale_dtype=E8M0),
            }[served.weight.block]
            inputs = {
                "weight_only": None,
                "tensorwise": fp8("tensor", dynamic=served.input_scale is None),
                "rowwise": fp8("token", dynamic=True),
                "blockwise": fp8("group", group_size=BLOCK_WIDTH, dynamic=True),
                "mxfp8": fp8("group", group_size=MX_WIDTH, scale_dtype=E8M0, dynamic=True),
            }[name_of(served)]
            targets = names if len(members) > 1 else ["Linear"]
            groups[f"group_{index}"] = QuantizationScheme(targets=targets, weights=weights, input_activations=inputs)
        layout = "naive-quantized" if all(served.activation is None for served in members) else "float-quantized"
        if any(served.is_mx for served in members):
            for group, served in zip(groups.values(), members, strict=True):
                group.format = "mxfp8-quantized" if served.is_mx else layout
            layout = "mxfp8-quantized" if all(served.is_mx for served in members) else "mixed-precision"
        ignored = [pattern for each in floats for pattern in _patterns(each)]
        whole = QuantizationConfig(
            config_groups=groups, format=layout, quantization_status="compressed", ignore=ignored
        )
        content: dict[str, Any] = whole.model_dump(mode="json")
        return content


def _patterns(layer: Layer) -> list[str]:
    endings = [engine.experts_pattern for engine in ENGINES if engine.experts_pattern and layer.is_stack]
    return [*layer.names, *(f"re:{re.escape(name)}{ending}" for name in layer.names for ending in endings)]
