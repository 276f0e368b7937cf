"""What a convention for FP8 files implements. In all of them, a value is its code times its scale."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge import kernels
from fp8bridge.errors import Error, warn
from fp8bridge.formats.conventions import config_fields
from fp8bridge.kernels.scaling import PER_ROW, PER_STRIP, PER_TENSOR, PER_TILE, WHOLE, Block, Scaled, scales_as
from fp8bridge.tensor import blocks, rounding
from fp8bridge.tensor.recipes import StorageRecipe

USUAL_BLOCKS = (PER_TENSOR, PER_ROW, PER_TILE, PER_STRIP)
Unpacked = dict[str, tuple[str, Block]]
"""For each weight that a file describes by itself: the key of its codes there, and its block."""


class ScaleLayout(NamedTuple):
    """Holds what a file's config says of its scales."""

    blocks: tuple[Block, ...] = USUAL_BLOCKS  # a weight's scales may have any of these
    is_declared: bool = True  # False: no config names a convention, as for a single file
    is_packed: bool = True  # False: the weights are still float, beside the scales that they would get
    stacks_by_column: bool = False  # a stack has a scale for each column, whatever shape those are given
    rounding_inputs: tuple[Block, ...] = ()  # layers whose weights have these blocks are meant to round their inputs
    input_bound: float | None = None  # at which they clip those first
    static_inputs: Mapping[str, bool] = {}  # whether a layer has an input scale: by name, "re:" pattern or "Linear"
    has_fp8_cache: bool = False  # keys and values are meant to be cached in FP8

    def has_static_input(self, names: Collection[str]) -> bool | None:
        """Returns whether the layer with these names has an input scale, or None if the config does not say."""
        for target, is_static in self.static_inputs.items():
            if target in names or (target.startswith("re:") and any(re.match(target[3:], each) for each in names)):
                return is_static
        return self.static_inputs.get("Linear")


class ExportedLayer(NamedTuple):
    """Holds a module's name in memory, which transformers matches, and its names in the file, which vLLM matches."""

    names: tuple[str, ...]
    is_stack: bool = False
    is_linear: bool = True  # False: a router, say, which only some engines build as a linear layer


class Convention:
    """Detects, decodes and encodes one kind of FP8 file. To be read only, it needs just `methods` and `layout`."""

    methods: tuple[str, ...] = ()  # the values of quant_method
    sidecar: str | None = None  # a file that holds the config, where config.json does not
    scales: tuple[str, ...] = ()  # names within a layer, beyond weight_scale and weight_scale_inv
    input_scales: tuple[str, ...] = ()  # likewise, beyond input_scale
    markers: tuple[str, ...] = ()  # keys that hold no values of the model's

    config_keys: tuple[str, ...] = ()  # those that describe the file's own weights. Any other is carried to an export.

    format = ""  # its name for `export`, if it can be written
    scale_name = "weight_scale"
    written_blocks: tuple[Block, ...] = ()

    def layout(self, config: Mapping[str, Any], where: object) -> ScaleLayout:
        """Returns the layout of scales that a `quantization_config` declares, and refuses what is not plain FP8."""
        return ScaleLayout()

    def detects(self, config: Mapping[str, Any]) -> bool:
        """Returns whether a config that has no quant_method belongs to this convention."""
        return False

    def unpack(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Unpacked:
        """Gives the weights that a file describes by itself their usual keys and dtypes. It is asked of every file."""
        return {}

    def float_input_layers(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Collection[str]:
        """Returns the keys of the weights that a file forbids to round their inputs. It is asked of every file."""
        return ()

    def check(self, layers: Mapping[str, StorageRecipe]) -> None:
        """Refuses recipes that cannot be written together."""

    def config(self, layers: Mapping[ExportedLayer, StorageRecipe], floats: Iterable[ExportedLayer]) -> dict[str, Any]:
        raise NotImplementedError

    def cache_config(self, of_source: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the config entries that declare an FP8 KV cache."""
        return {}

    def in_own_blocks(self, key: str, parts: Scaled, recipe: StorageRecipe) -> Scaled | None:
        """Returns a weight in the blocks that this convention writes, or None if it must be written in float."""
        if (exact := blocks.in_blocks(parts, recipe.weight.block)) is not None:
            return exact
        warn(f"{key} has been scaled in parts, as after a write into its shards, so it is rounded again as a whole.")
        return rounding.quantize(kernels.dequantize(parts, torch.float32), recipe.weight)

    def encode(self, key: str, parts: Scaled, recipe: StorageRecipe) -> dict[str, Tensor]:
        """Returns the tensors that a file holds for a weight, as copies, because loaders refuse shared memory."""
        scale = scales_as(parts.scale if any(parts.block) else parts.scale.reshape(1), recipe.weight.scale_dtype)
        layer, is_weight = key.removesuffix("weight"), key.rpartition(".")[2] == "weight"
        found = {key: parts.codes, layer + self.scale_name if is_weight else f"{key}_scale": scale}
        if recipe.input_scale is not None:
            static = torch.tensor([recipe.input_scale], dtype=torch.float32, device=scale.device)
            found[layer + "input_scale" if is_weight else f"{key}_input_scale"] = static
        return {name: each.clone(memory_format=torch.contiguous_format) for name, each in found.items()}


def method_of(config: Mapping[str, Any]) -> str | None:
    return config_fields.text(config, "quant_method")


class NotFp8Error(Error):
    """A file is quantized in some other way, which another loader may read."""


def not_fp8(cause: str) -> Error:
    return NotFp8Error(f"{cause}. fp8bridge reads float and FP8 weights. Use the model's float or FP8 release.")


def blocks_for(dims: int, layout: Block) -> list[tuple[int, ...]]:
    """Returns what a matrix's block can mean for a tensor of `dims` dimensions, such as a stack or a convolution."""
    choices: list[tuple[int, ...]] = [(WHOLE,) * dims] if layout == PER_TENSOR else []
    choices += [(1, *layout)[-dims:]] if dims in (2, 3) else []
    if dims > 2 and layout == PER_ROW:
        choices.append((1, *(WHOLE,) * (dims - 1)))
    if dims == 3 and layout == PER_ROW:  # transposed experts
        choices.append((1, WHOLE, 1))
    return choices
