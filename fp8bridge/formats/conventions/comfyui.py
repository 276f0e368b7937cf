"""ComfyUI's single files, which have no config."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8bridge.errors import Error, warn
from fp8bridge.formats.conventions.protocol import Convention, Unpacked, not_fp8
from fp8bridge.kernels.scaling import E4M3, E5M2, PER_TENSOR, Scaled
from fp8bridge.tensor import blocks
from fp8bridge.tensor.recipes import StorageRecipe


class ComfyUi(Convention):
    scales = ("scale_weight",)
    input_scales = ("scale_input",)
    markers = ("comfy_quant", "scaled_fp8")

    def in_own_blocks(self, key: str, parts: Scaled, recipe: StorageRecipe) -> Scaled | None:
        if (
            parts.codes.dim() == 2
            and parts.codes.dtype in (E4M3, E5M2)
            and (exact := blocks.in_blocks(parts, PER_TENSOR))
        ):
            return exact
        warn(f"{key} will be float, with the same values: ComfyUI reads linear layers with one scale.")
        return None

    def encode(self, key: str, parts: Scaled, recipe: StorageRecipe) -> dict[str, Tensor]:
        """Returns a weight's tensors, with scales that have no dimension and a tensor of text that describes it."""
        found = {name: each if name == key else each[0] for name, each in super().encode(key, parts, recipe).items()}
        note: dict[str, Any] = {"format": str(parts.codes.dtype).removeprefix("torch.")}
        if recipe.activation is None:
            note["full_precision_matrix_mult"] = True
        text = torch.tensor(list(json.dumps(note).encode()), dtype=torch.uint8)
        return found | {f"{key.removesuffix('weight')}comfy_quant": text}

    def unpack(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Unpacked:
        """Views codes that were saved as bytes in the FP8 format that their layer's note names."""
        for layer, about in _notes(tensors, header, where).items():
            if (name := about.get("format")) not in ("float8_e4m3fn", "float8_e5m2"):
                raise not_fp8(f"{layer} in {where} is quantized to {name}")
            for key in _keys(layer):
                if key in tensors and tensors[key].dtype == torch.uint8:
                    tensors[key] = tensors[key].view(getattr(torch, name))
        return {}

    def float_input_layers(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Collection[str]:
        notes = _notes(tensors, header, where)
        marked = {key for layer in notes if notes[layer].get("full_precision_matrix_mult") for key in _keys(layer)}
        # Older files ask it of a whole model, by a marker of two elements.
        markers = (key for key in tensors if key.endswith("scaled_fp8") and tensors[key].numel() == 2)
        models = tuple(key.removesuffix("scaled_fp8") for key in markers)
        return marked | {key for key in tensors if key.startswith(models)}


def _notes(tensors: dict[str, Any], header: Mapping[str, str], where: object) -> dict[str, dict[str, Any]]:
    """Returns ComfyUI's note on each layer, from the header or from a tensor of text beside the layer."""
    try:
        layers = dict(json.loads(header.get("_quantization_metadata", "{}")).get("layers", {}))
        for key in (key for key in tensors if key.endswith(".comfy_quant")):
            layers[key.removesuffix(".comfy_quant")] = json.loads(bytes(tensors[key].tolist()))
    except (ValueError, TypeError, AttributeError) as error:
        raise Error(f"The notes on quantization in {where} are damaged ({error}). Download it again.") from error
    return {layer: about if isinstance(about, dict) else {"format": about} for layer, about in layers.items()}


def _keys(layer: str) -> tuple[str, ...]:
    return f"{layer}.weight", f"model.diffusion_model.{layer}.weight"
