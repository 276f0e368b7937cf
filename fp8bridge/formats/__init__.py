"""Published FP8 files: one module for each convention, and one reader and one writer over them."""

from collections.abc import Mapping
from typing import Any

from fp8bridge.errors import Error
from fp8bridge.formats import (
    comfyui,
    compressed_tensors,
    diffusers_folder,
    fbgemm,
    fields,
    hub_fp8,
    modelopt,
    mxfp4,
    quark,
    saved_tensors,
    torchao,
)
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
    saved_tensors.SavedTensors(),
    mxfp4.Mxfp4(),
)
_COMMON_KEYS = ("quant_method", "modules_to_not_convert", "ignored_layers", "dequantize")


def layout_of(config: Any, where: object) -> Layout:
    """From a `quantization_config`. It refuses what is not FP8."""
    if not config:
        return Layout(is_declared=False)
    try:
        config = fields.table({"quantization_config": config}, "quantization_config")
        if (convention := convention_of(config)) is None:
            raise not_fp8(f"{where} is quantized by {method_of(config)}")
        return convention.layout(config, where)
    except fields.OddValueError as error:
        raise Error(f"In {where}, {error}. Correct it, or download the model again.") from None


def convention_of(config: Mapping[str, Any]) -> Convention | None:
    method = method_of(config)
    return next((each for each in CONVENTIONS if method in each.methods or (not method and each.detects(config))), None)


def unknown_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Of a `quantization_config`: those that say nothing which an export says anew."""
    convention = convention_of(config)
    known = {*_COMMON_KEYS, *(convention.config_keys if convention else ())}
    return {key: value for key, value in config.items() if key not in known}


def named(format: str) -> Convention:
    writable = {each.format: each for each in CONVENTIONS if each.format}
    if format not in writable:
        raise Error(f"Unknown format {format!r}. Choose from {', '.join(map(repr, writable))}.")
    return writable[format]
