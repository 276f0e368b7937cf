"""ComfyUI's single files, which have no config."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.formats.conventions.protocol import Convention, Unpacked, not_fp8
from fp8bridge.kernels import swizzle
from fp8bridge.kernels.scaling import E4M3, E5M2, E8M0, PER_GROUP, Scaled, grid, round_up
from fp8bridge.tensor.recipes import StorageRecipe

COMFYUI = "comfyui"
_DTYPES = {"float8_e4m3fn": E4M3, "float8_e5m2": E5M2, "mxfp8": E4M3}


class ComfyUi(Convention):
    scales = ("scale_weight",)
    input_scales = ("scale_input",)
    markers = ("comfy_quant", "scaled_fp8")
    format = COMFYUI

    def encode(self, key: str, parts: Scaled, recipe: StorageRecipe) -> dict[str, Tensor]:
        """Returns a weight's tensors, with a tensor of text that describes it. MX scales lie as cuBLAS reads them."""
        layer, found = key.removesuffix("weight"), super().encode(key, parts, recipe)
        note: dict[str, Any] = {"format": "mxfp8" if recipe.is_mx else str(parts.codes.dtype).removeprefix("torch.")}
        if recipe.activation is None:
            note["full_precision_matrix_mult"] = True
        for name, scale in found.items():
            if name != key:
                found[name] = swizzle.swizzled(scale).view(round_up(len(scale), 128), -1) if recipe.is_mx else scale[0]
        return found | {f"{layer}comfy_quant": torch.tensor(list(json.dumps(note).encode()), dtype=torch.uint8)}

    def unpack(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Unpacked:
        """Views codes that were saved as bytes in the format that their layer's note names, and orders MX scales."""
        in_mx: Unpacked = {}
        for layer, about in _notes(tensors, header, where).items():
            if (name := about.get("format")) not in tuple(_DTYPES):
                raise not_fp8(f"{layer} in {where} is quantized to {name}")
            for key in (key for key in _keys(layer) if key in tensors and tensors[key].itemsize == 1):
                if tensors[key].dtype == torch.uint8:
                    tensors[key] = tensors[key].view(_DTYPES[name])
                if name == "mxfp8" and f"{key}_scale" in tensors:
                    tensors[f"{key}_scale"] = _unswizzled(tensors[f"{key}_scale"], tensors[key], f"{key} in {where}")
                    in_mx[key] = key, PER_GROUP
        return in_mx

    def float_input_layers(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Collection[str]:
        notes = _notes(tensors, header, where)
        marked = {key for layer in notes if notes[layer].get("full_precision_matrix_mult") for key in _keys(layer)}
        # Older files ask it of a whole model, by a marker of two elements.
        markers = (key for key in tensors if key.endswith("scaled_fp8") and tensors[key].numel() == 2)
        models = tuple(key.removesuffix("scaled_fp8") for key in markers)
        return marked | {key for key in tensors if key.startswith(models)}


def _unswizzled(scale: Tensor, codes: Tensor, what: str) -> Tensor:
    if codes.dim() != 2 or scale.itemsize != 1 or scale.numel() != swizzle.size(*grid(codes.shape, PER_GROUP)):
        raise Error(f"The MXFP8 scales of {what} do not fit it. Download the file again.")
    return swizzle.unswizzled(scale.view(E8M0), *grid(codes.shape, PER_GROUP))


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
