"""What each serving format can hold, and how its config says so."""

import collections
from typing import Any, NamedTuple

from fp8bridge.errors import Error
from fp8bridge.kernels.formats import BLOCK_WIDTH
from fp8bridge.tensor.recipes import STORAGE

SCALE_NAMES = {
    "compressed-tensors": "weight_scale",
    "fp8": "weight_scale_inv",
}  # in both, the codes are multiplied by it


class Served(NamedTuple):
    recipe: str
    is_static: bool  # the input has a calibrated scale


def config(format: str, layers: dict[str, Served], ignored: list[str]) -> dict[str, Any]:
    if format not in SCALE_NAMES:
        raise Error(f"Unknown format {format!r}. Choose from {', '.join(map(repr, SCALE_NAMES))}.")
    for name, (recipe, _) in layers.items():
        if recipe not in STORAGE:
            raise Error(
                f"No serving format holds the recipe {recipe!r} of {name}. Use fp8bridge.save, or a named recipe."
            )
        if format == "fp8" and recipe != "blockwise":
            raise Error(
                f"format='fp8' holds only 'blockwise', and {name} has {recipe!r}. Use format='compressed-tensors'."
            )
    if format == "compressed-tensors":
        return _compressed_tensors(layers, ignored)
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK_WIDTH, BLOCK_WIDTH],
        "modules_to_not_convert": ignored,  # transformers' name
        "ignored_layers": ignored,  # vLLM's
    }


def _compressed_tensors(layers: dict[str, Served], ignored: list[str]) -> dict[str, Any]:
    try:
        from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    except ImportError as error:
        raise Error(f"This format needs compressed-tensors ({error}). Install fp8bridge[export].") from error

    def fp8(strategy: str, **options: Any) -> Any:
        return QuantizationArgs(num_bits=8, type="float", strategy=strategy, **options)

    members = collections.defaultdict(list)
    for name, served in layers.items():
        members[served].append(name)
    groups = {}
    for index, ((recipe, is_static), names) in enumerate(members.items()):
        weights, inputs = {
            "weight_only": (fp8("channel"), None),
            "tensorwise": (fp8("tensor"), fp8("tensor", dynamic=not is_static)),
            "rowwise": (fp8("channel"), fp8("token", dynamic=True)),
            "blockwise": (
                fp8("block", block_structure=[BLOCK_WIDTH] * 2),
                fp8("group", group_size=BLOCK_WIDTH, dynamic=True),
            ),
        }[recipe]
        targets = names if len(members) > 1 else ["Linear"]
        groups[f"group_{index}"] = QuantizationScheme(targets=targets, weights=weights, input_activations=inputs)
    layout = "naive-quantized" if all(served.recipe == "weight_only" for served in members) else "float-quantized"
    whole = QuantizationConfig(config_groups=groups, format=layout, quantization_status="compressed", ignore=ignored)
    content: dict[str, Any] = whole.model_dump(mode="json")
    return content
