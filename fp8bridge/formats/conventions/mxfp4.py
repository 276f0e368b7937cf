"""MXFP4 experts, as gpt-oss and DeepSeek-V4 have them. MXFP8 holds them exactly: each e2m1 value is in e4m3."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.formats.conventions.protocol import Convention, ScaleLayout, Unpacked
from fp8bridge.formats.file_tensor import LazyFileFp8Tensor
from fp8bridge.kernels.scaling import E4M3, E8M0, MX, MX_WIDTH, PER_GROUP, Scaled, scales_as
from fp8bridge.tensor import blocks
from fp8bridge.tensor.recipes import StorageRecipe

_OF_EXPERTS = re.compile(r"experts\.|^(gate_up|down)_proj$")  # in a file, or in a module that transformers has loaded
_STACK = "_blocks"  # gpt-oss: experts, outputs, groups, and the bytes of a group
_GROUP_BYTES, _NAN = MX_WIDTH // 2, 255
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_PANEL_BYTES = 2**22  # that are widened at a time, because an index takes four times as much


class Mxfp4Tensor(LazyFileFp8Tensor):
    """A file holds this tensor with two codes in each byte, and it is widened to MXFP8 as it is read."""


class Mxfp4(Convention):
    methods = ("mxfp4",)

    def layout(self, config: Mapping[str, Any], where: object) -> ScaleLayout:
        return ScaleLayout((PER_GROUP,))

    def unpack(self, tensors: dict[str, Any], header: Mapping[str, str], where: object) -> Unpacked:
        found = {}
        for key in packed_keys(tensors):
            scale_key, name = _scale_key(key, tensors), key.removesuffix(_STACK)
            if scale_key is None:
                raise Error(f"{key} in {where} is packed, and its scale is missing. Download the model again.")
            if _fits(tensors[key], tensors[scale_key], name != key):
                scale = tensors.pop(scale_key).view(E8M0)
                if not scale.is_meta and scale.numel() and scale.max() == _NAN:
                    raise Error(f"{scale_key} in {where} holds NaN. Download the model again.")
                tensors[name], found[name] = _packed(tensors.pop(key), scale, name != key), (key, PER_GROUP)
            else:
                raise Error(
                    f"{key} in {where} is {tensors[key].dtype}, and its {scale_key} is not that of MXFP4. fp8bridge "
                    "reads no NVFP4 and no integers. Use the model's float, FP8 or MXFP4 release."
                )
        return found


def packed_keys(tensors: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the experts' weights that are held as bytes."""
    in_bytes = [key for key, each in tensors.items() if getattr(each, "dtype", None) in (torch.int8, torch.uint8)]
    return [key for key in in_bytes if _OF_EXPERTS.search(key) and key.endswith((".weight", "_proj", _STACK))]


def _scale_key(key: str, tensors: Mapping[str, Any]) -> str | None:
    names = (f"{key.removesuffix(_STACK)}_scales", f"{key.removesuffix('weight')}scale", f"{key}_scale_inv")
    return next((name for name in (*names, f"{key}_scale") if name in tensors), None)


def _fits(packed: Tensor, scale: Tensor, is_grouped: bool) -> bool:
    is_e8m0 = scale.element_size() == 1 and not scale.dtype.is_signed and scale.dim() > 1
    if is_grouped:
        return is_e8m0 and scale.dim() == 3 and packed.shape == (*scale.shape, _GROUP_BYTES)
    return is_e8m0 and packed.shape == (*scale.shape[:-1], scale.shape[-1] * _GROUP_BYTES)


def _packed(raw: Tensor, scale: Tensor, is_transposed: bool) -> Mxfp4Tensor:
    """Wraps packed codes and their scales. gpt-oss's model has a row for each input, its file for each output."""
    shape, block = (*scale.shape[:-1], scale.shape[-1] * MX_WIDTH), (*[1] * (scale.dim() - 1), MX_WIDTH)
    dims = [0, 2, 1] if is_transposed else list(range(scale.dim()))

    def widen(raw: Tensor) -> Scaled:
        return blocks.permute(Scaled(_codes(raw).view(shape), scales_as(scale, torch.float32), block), dims)

    form = [shape[dim] for dim in dims], tuple(block[dim] for dim in dims), E4M3
    return Mxfp4Tensor(raw, widen, form, StorageRecipe(MX, MX))


def _codes(raw: Tensor) -> Tensor:
    packed = raw.view(torch.uint8).flatten()
    pairs, table = torch.empty_like(packed, dtype=torch.int16), _pairs_of_codes().to(raw.device)
    for panel, out in zip(packed.split(_PANEL_BYTES), pairs.split(_PANEL_BYTES), strict=True):
        torch.index_select(table, 0, panel.int(), out=out)
    return pairs.view(E4M3)


@functools.cache
def _pairs_of_codes() -> Tensor:
    """Returns a table with two e4m3 codes, in an int16, for each byte. The low nibble comes first."""
    values = [*_E2M1, *(-each for each in _E2M1)]
    pairs = torch.tensor([(low, high) for high in values for low in values], dtype=torch.float32, device="cpu")
    return pairs.to(E4M3).view(torch.int16).flatten()
