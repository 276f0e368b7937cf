"""`compressed-tensors`, which llm-compressor writes."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fp8bridge.engines import ENGINES
from fp8bridge.errors import Error
from fp8bridge.formats.conventions import config_fields
from fp8bridge.formats.conventions.protocol import Convention, ExportedLayer, ScaleLayout, method_of, not_fp8
from fp8bridge.kernels.scaling import (
    BLOCK_WIDTH,
    E8M0,
    MX_WIDTH,
    PER_GROUP,
    PER_ROW,
    PER_TENSOR,
    PER_TILE,
    WHOLE,
    Block,
)
from fp8bridge.tensor.recipes import StorageRecipe, name_of


class CompressedTensors(Convention):
    methods = ("compressed-tensors",)

    config_keys = (
        *("config_groups", "format", "ignore", "quantization_status", "kv_cache_scheme", "global_compression_ratio"),
        *("sparsity_config", "transform_config", "version", "run_compressed"),
    )
    format = "compressed-tensors"
    written_blocks = (PER_TENSOR, PER_ROW, PER_TILE, PER_GROUP)

    def layout(self, config: Mapping[str, Any], where: object) -> ScaleLayout:
        if (
            config.get("transform_config")
            or config_fields.table(config, "sparsity_config").get("format", "dense") != "dense"
        ):
            raise not_fp8(f"{where} has a transform_config or a sparsity_config, which change its weights")
        groups = [each for each in config_fields.tables(config, "config_groups") if each.get("weights")]
        blocks = [_block(config_fields.table(each, "weights"), where) for each in groups]
        with_float_inputs = {
            block for block, each in zip(blocks, groups, strict=True) if not each.get("input_activations")
        }
        return ScaleLayout(
            tuple(blocks),
            is_packed=config.get("quantization_status", "compressed") == "compressed",
            rounding_inputs=tuple(each for each in blocks if each not in with_float_inputs),
            static_inputs={
                name: _is_static(each) for each in groups for name in config_fields.patterns(each, "targets")
            },
            has_fp8_cache=config_fields.table(config, "kv_cache_scheme").get("type") == "float",
        )

    def cache_config(self, of_source: Mapping[str, Any]) -> dict[str, Any]:
        by_tensor = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
        return {"kv_cache_scheme": of_source["kv_cache_scheme"] if method_of(of_source) in self.methods else by_tensor}

    def config(self, layers: Mapping[ExportedLayer, StorageRecipe], floats: Iterable[ExportedLayer]) -> dict[str, Any]:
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


def _block(weights: Mapping[str, Any], where: object) -> Block:
    if (weights.get("type"), config_fields.number(weights, "num_bits")) != ("float", 8):
        raise not_fp8(f"{where} is quantized to {weights.get('type')}{weights.get('num_bits')}")
    height, width = (
        int(weights.get("strategy") not in ("tensor", None)),
        config_fields.number(weights, "group_size") or WHOLE,
    )
    return config_fields.block(weights, "block_structure") or (height, max(int(width), WHOLE))


def _is_static(group: Mapping[str, Any]) -> bool:
    inputs = config_fields.table(group, "input_activations")
    return bool(inputs) and not inputs.get("dynamic")


def _patterns(layer: ExportedLayer) -> list[str]:
    if not layer.is_stack:
        return list(layer.names)
    single_experts = [rf"re:{re.escape(name)}\.\d+\..*" for name in layer.names]
    # An engine translates plain names into those of its own classes, and leaves a regular expression as it is.
    aliases = [f"{name}.{alias}" for name in layer.names for engine in ENGINES for alias in engine.experts_aliases]
    return [*layer.names, *single_experts, *aliases]
