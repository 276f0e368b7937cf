"""ComfyUI's single files, which have no config."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from fp8bridge.errors import Error
from fp8bridge.formats.convention import Convention, Unpacked, not_fp8


class ComfyUi(Convention):
    scales = ("scale_weight",)
    input_scales = ("scale_input",)
    markers = ("comfy_quant", "scaled_fp8")

    def unpack(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Unpacked:
        """It names each layer's format, and may save its codes as bytes."""
        try:
            layers = json.loads(header.get("_quantization_metadata", "{}")).get("layers", {})
            notes = {
                key.removesuffix(".comfy_quant"): each for key, each in tensors.items() if key.endswith(".comfy_quant")
            }
            layers |= {layer: json.loads(bytes(each.tolist())) for layer, each in notes.items()}
        except ValueError as error:
            raise Error(f"The notes on quantization in {where} are damaged ({error}). Download it again.") from error
        for layer, about in layers.items():
            name = about.get("format") if isinstance(about, dict) else about
            if name not in ("float8_e4m3fn", "float8_e5m2"):
                raise not_fp8(f"{layer} in {where} is quantized to {name}")
            for key in (f"{layer}.weight", f"model.diffusion_model.{layer}.weight"):
                if key in tensors and tensors[key].dtype == torch.uint8:
                    tensors[key] = tensors[key].view(getattr(torch, name))
        return {}
