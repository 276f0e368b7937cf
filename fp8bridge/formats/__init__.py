"""Published FP8 files: one module for each convention, and one reader and one writer over them."""

from collections.abc import Mapping
from typing import Any

from fp8bridge.errors import Error
from fp8bridge.formats import comfyui, compressed_tensors, diffusers_folder, fbgemm, hub_fp8, modelopt, quark, torchao
from fp8bridge.formats.convention import Convention, Layout, method_of, not_fp8

CONVENTIONS: tuple[Convention, ...] = (
    compressed_tensors.CompressedTensors(),
    hub_fp8.HubFp8(),
    comfyui.ComfyUi(),
    modelopt.Modelopt(),
    fbgemm.Fbgemm(),
    quark.Quark(),
    torchao.Torchao(),
    diffusers_folder.DiffusersFolder(),
)


def layout_of(config: Mapping[str, Any] | None, where: object) -> Layout:
    """From a `quantization_config`. It refuses what is not FP8."""
    if not config:
        return Layout(is_declared=False)
    method = method_of(config)
    for each in CONVENTIONS:
        if method in each.methods or (method is None and each.detects(config)):
            return each.layout(config, where)
    raise not_fp8(f"{where} is quantized by {method}")


def named(format: str) -> Convention:
    writable = {each.format: each for each in CONVENTIONS if each.format}
    if format not in writable:
        raise Error(f"Unknown format {format!r}. Choose from {', '.join(map(repr, writable))}.")
    return writable[format]
