"""What each serving format can hold, and how its config says so."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fp8bridge.errors import Error
from fp8bridge.kernels.formats import BLOCK_WIDTH, E8M0, MX_WIDTH, PER_GROUP, PER_ROW, PER_TENSOR, PER_TILE, Block
from fp8bridge.tensor.recipes import STORAGE

COMPRESSED, HUB = "compressed-tensors", "fp8"
SCALE_NAMES = {COMPRESSED: "weight_scale", HUB: "weight_scale_inv"}  # in both, the codes are multiplied by it
BLOCKS = {COMPRESSED: (PER_TENSOR, PER_ROW, PER_TILE, PER_GROUP), HUB: (PER_TILE, PER_GROUP)}

# The layers that vLLM joins into one, which is then FP8 or float as a whole.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


class Served(NamedTuple):
    block: Block  # of the weight
    recipe: str  # how the input is rounded
    is_static: bool  # the input has a calibrated scale


class Layer(NamedTuple):
    """A module under its name in memory, which transformers matches, and those in the file, which vLLM matches."""

    names: tuple[str, ...]
    is_stack: bool = False

    def patterns(self) -> list[str]:
        """vLLM looks a stack up by the name of its first expert's projection."""
        return [*self.names, *(rf"re:{re.escape(name)}\.\d+\..*" for name in self.names if self.is_stack)]


def fused_with(name: str) -> str:
    """A name that is the same for all parts of a fused layer."""
    parent, _, leaf = name.rpartition(".")
    return f"{parent}.{next((parts[0] for parts in _FUSED if leaf in parts), leaf)}"


def check(format: str, layers: dict[str, Served]) -> None:
    if format not in SCALE_NAMES:
        raise Error(f"Unknown format {format!r}. Choose from {', '.join(map(repr, SCALE_NAMES))}.")
    for name, (block, recipe, _) in layers.items():
        if recipe not in STORAGE:
            raise Error(
                f"No serving format holds the recipe {recipe!r} of {name}. Use fp8bridge.save, or a named recipe."
            )
        if format == HUB and (block not in BLOCKS[HUB] or block != next(iter(layers.values())).block):
            raise Error(
                f"format='fp8' holds only 'blockwise' or only 'mxfp8', and {name} has {recipe!r}. "
                "Use format='compressed-tensors'."
            )


def unreadable_reason(format: str, served: Served, shape: Sequence[int], is_stack: bool) -> str | None:
    """Why transformers or vLLM would refuse or misread a matrix."""
    if served.block == PER_TILE and any(size % BLOCK_WIDTH for size in shape):
        return f"loaders misread block scales on a width that {BLOCK_WIDTH} does not divide"
    if served.block == PER_GROUP and shape[1] % MX_WIDTH:
        return f"loaders misread MX scales on a width that {MX_WIDTH} does not divide"
    if served.block == PER_TILE and is_stack and format == COMPRESSED:
        return "transformers reads experts with block scales only from format='fp8'"
    return None


def config(format: str, layers: dict[Layer, Served], floats: Iterable[Layer]) -> dict[str, Any]:
    if format == COMPRESSED:
        return _compressed_tensors(layers, [pattern for each in floats for pattern in each.patterns()])
    ignored = [name for each in floats for name in each.names]
    block = next(iter(layers.values())).block
    return {
        "quant_method": "mxfp8" if block == PER_GROUP else "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        **({"scale_fmt": "ue8m0"} if block == PER_GROUP else {}),
        "modules_to_not_convert": ignored,  # transformers' name
        "ignored_layers": ignored,  # vLLM's
    }


def _compressed_tensors(layers: dict[Layer, Served], ignored: list[str]) -> dict[str, Any]:
    try:
        from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    except ImportError as error:
        raise Error(f"This format needs compressed-tensors ({error}). Install fp8bridge[export].") from error

    def fp8(strategy: str, **options: Any) -> Any:
        return QuantizationArgs(num_bits=8, type="float", strategy=strategy, **options)

    members: dict[Served, list[str]] = collections.defaultdict(list)
    for layer, served in layers.items():
        members[served] += layer.patterns()
    groups = {}
    for index, ((block, recipe, is_static), names) in enumerate(members.items()):
        weights = {
            PER_TENSOR: fp8("tensor"),
            PER_ROW: fp8("channel"),
            PER_TILE: fp8("block", block_structure=list(PER_TILE)),
            PER_GROUP: fp8("group", group_size=MX_WIDTH, scale_dtype=E8M0),
        }[block]
        inputs = {
            "weight_only": None,
            "tensorwise": fp8("tensor", dynamic=not is_static),
            "rowwise": fp8("token", dynamic=True),
            "blockwise": fp8("group", group_size=BLOCK_WIDTH, dynamic=True),
            "mxfp8": fp8("group", group_size=MX_WIDTH, scale_dtype=E8M0, dynamic=True),
        }[recipe]
        targets = names if len(members) > 1 else ["Linear"]
        groups[f"group_{index}"] = QuantizationScheme(targets=targets, weights=weights, input_activations=inputs)
    layout = "naive-quantized" if all(served.recipe == "weight_only" for served in members) else "float-quantized"
    if any(served.block == PER_GROUP for served in members):
        for group, served in zip(groups.values(), members, strict=True):
            group.format = "mxfp8-quantized" if served.block == PER_GROUP else layout
        layout = "mxfp8-quantized" if all(served.block == PER_GROUP for served in members) else "mixed-precision"
    whole = QuantizationConfig(config_groups=groups, format=layout, quantization_status="compressed", ignore=ignored)
    content: dict[str, Any] = whole.model_dump(mode="json")
    return content
