"""One module for each convention of FP8 files, and the lookup of the one that a config or a format names."""

from collections.abc import Mapping
from typing import Any

from fp8bridge.errors import Error
from fp8bridge.formats.conventions import (
    comfyui,
    compressed_tensors,
    config_fields,
    diffusers_folder,
    fbgemm,
    hub_fp8,
    modelopt,
    mxfp4,
    quark,
    saved_tensors,
    torchao,
)
from fp8bridge.formats.conventions.protocol import Convention, ScaleLayout, method_of, not_fp8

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
WRITABLE = {each.format: each for each in CONVENTIONS if each.format}
_FOUR_BITS = ("fp4", "mxfp4", "nvfp4")
_COMMON_KEYS = ("quant_method", "modules_to_not_convert", "ignored_layers", "dequantize")


def layout_of(config: Any, where: object) -> ScaleLayout:
    """Returns the layout of scales that a `quantization_config` declares, and refuses what is not FP8."""
    if not config:
        return ScaleLayout(is_declared=False)
    try:
        config = config_fields.table({"quantization_config": config}, "quantization_config")
        if (convention := convention_of(config)) is None:
            raise not_fp8(f"{where} is quantized by {method_of(config)}")
        return convention.layout(config, where)
    except config_fields.OddValueError as error:
        raise Error(f"In {where}, {error}. Correct it, or download the model again.") from None


def convention_of(config: Mapping[str, Any]) -> Convention | None:
    method = method_of(config)
    return next((each for each in CONVENTIONS if method in each.methods or (not method and each.detects(config))), None)


def unknown_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of a `quantization_config` that an export does not write anew."""
    convention = convention_of(config)
    known = {*_COMMON_KEYS, *(convention.config_keys if convention else ())}
    # What we write has nothing in four bits, and an engine would build its experts so by such an entry.
    return {key: value for key, value in config.items() if key not in known and value not in _FOUR_BITS}


def named(format: str) -> Convention:
    if format not in WRITABLE:
        raise Error(f"Unknown format {format!r}. Choose from {', '.join(map(repr, WRITABLE))}.")
    return WRITABLE[format]
