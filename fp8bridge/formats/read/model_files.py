"""Reads a published model's weight files a tensor at a time.

Each FP8 weight and its scales become one `FileFp8Tensor`. Its recipe has no `activation` if the file forbids the layer
to round its inputs.
"""

import collections
import math
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge.errors import Error
from fp8bridge.formats.conventions import CONVENTIONS, layout_of, mxfp4
from fp8bridge.formats.conventions.protocol import ScaleLayout, blocks_for, not_fp8
from fp8bridge.formats.file_tensor import FileFp8Tensor, LazyFileFp8Tensor
from fp8bridge.io import files
from fp8bridge.kernels.scaling import (
    E8M0,
    MX,
    MX_WIDTH,
    PER_GROUP,
    PER_ROW,
    PER_TENSOR,
    Block,
    Cast,
    Scaled,
    check_codes,
    grid,
    has_finite_scales,
    has_nan_codes,
    round_up,
    scales_as,
    with_float_scales,
)
from fp8bridge.tensor.recipes import StorageRecipe

# After a weight's key, and after the name of its layer. Files mix the names of the conventions.
_SCALES = ("_scale_inv", "_scale", "_weight_scale"), tuple(name for each in CONVENTIONS for name in each.scales)
_INPUT_SCALES = (
    ("_input_scale", "_activation_scale"),
    ("input_scale", *(name for each in CONVENTIONS for name in each.input_scales)),
)
CONFIG_FILES = ("config.json", *(each.sidecar for each in CONVENTIONS if each.sidecar))
_MARKERS = {name for each in CONVENTIONS for name in each.markers}
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_NOT_FP8 = {"weight_scale_2", "weight_packed", "weight_global_scale", "qweight", "pre_quant_scale", "weight_g_idx"}


# Of a KV cache, or of what else attention rounds. They stay float here, and so are no part of the model.
ATTENTION_SCALE = re.compile(r"\.(q|k|v|kv|output|prob_output)_scale$")
TEXT_ENCODER = re.compile(r"(text_encoders\.\w+|conditioner\.embedders\.\d+|cond_stage_model)\.")  # in a single file
_OWN_SCALE = re.compile(r"(weight_scale(_inv)?|scale_weight|weight_quantizer\._scale)$")


class ModelFiles:
    """Maps a model's `tensors` from its files, so that they take up memory only where they are read."""

    def __init__(self, paths: Sequence[str | Path] = (), tensors: Mapping[str, Any] | None = None, where: Any = None):
        self.raw, self.reader = dict(tensors or {}), files.SafetensorsReader()
        self.header: dict[str, str] = {}
        self.places: dict[str, Path] = {}
        for path in map(Path, paths):
            if path.suffix in (".bin", ".pt", ".pth", ".ckpt"):
                self.raw |= _unpickled(path)
            else:
                mapped, header = files.mapped(path)
                self.raw |= mapped
                self.header |= header
                self.places |= dict.fromkeys(mapped, path)
        self.tensors, self.raw_keys = self.raw, dict[str, str]()  # until it is decoded
        self.paths, self.layout = [Path(each) for each in paths], ScaleLayout(is_declared=False)
        self.folder = Path(paths[0]).parent if paths else None
        self.where = where or (paths[0] if len(paths) == 1 else self.folder)

    def __deepcopy__(self, memo: object) -> "ModelFiles":
        """Copies nothing, because transformers copies its quantizer, which may hold these files, for each weight."""
        return self

    def decode(self, layout: ScaleLayout | None = None) -> "ModelFiles":
        """Joins each FP8 weight with its scales, by default in the layout that the config beside the files names."""
        layout = self.layout = layout or layout_of(*config_in(self.folder))
        rest = dict(self.raw)
        own = {k: v for each in CONVENTIONS for k, v in each.unpack(rest, self.header, self.where).items()}
        self.tensors, self.raw_keys = rest, {name: key for name, (key, _) in own.items()}
        is_scaled = bool(layout.is_declared or scale_keys(rest) or any(_leaf(key) == "scaled_fp8" for key in rest))
        plain = [
            key for key, each in rest.items() if isinstance(each, Tensor) and not isinstance(each, mxfp4.Mxfp4Tensor)
        ]
        if not (is_scaled or holds_fp8(rest)):
            return self
        for key, tensor in rest.items():
            if _leaf(key) in _NOT_FP8 or (_leaf(key) in _ZERO_POINTS and tensor.float().any()):
                raise not_fp8(f"{self.where} has {key}, so it is not plain FP8")
        unrounded = {key for each in CONVENTIONS for key in each.float_input_layers(rest, self.header, self.where)}
        for key in (key for key in plain if _leaf(key) not in _MARKERS):
            if key in rest and is_raw_fp8(rest[key]) and not key.endswith(("_scale", "_scale_inv")):
                declared = layout._replace(blocks=(own[key][1],)) if key in own else layout
                rest[key] = _take(rest, key, declared, is_scaled, self.where)
                rest[key].recipe = rest[key].recipe._replace(activation=None if key in unrounded else Cast(PER_TENSOR))
            elif key in rest and _leaf(key) == "weight" and rest[key].dim() > 1:
                _drop_idle_scales(rest, key, layout, self.where)
        self.tensors = {key: each for key, each in rest.items() if _leaf(key) not in (*_MARKERS, *_ZERO_POINTS)}
        return self

    def read(self, key: str) -> Tensor:
        """Reads a tensor from a mapping that is soon dropped, so that its pages leave this process."""
        tensor, raw_key = self.tensors[key], self.raw_keys.get(key, key)
        if raw_key not in self.places:
            return tensor  # type: ignore[no-any-return]
        raw = self.reader.read(self.places[raw_key], raw_key)
        return tensor.with_raw(raw) if isinstance(tensor, FileFp8Tensor) else raw

    def remove_padding(self, key: str, shape: Sequence[int]) -> None:
        """Cuts a single file's MXFP8 weight to its layer's shape, if it has been padded to whole groups."""
        tensor, padded = self.tensors[key], tuple(round_up(size, MX_WIDTH) for size in shape)
        is_mx = isinstance(tensor, FileFp8Tensor) and tensor.recipe.is_mx
        if is_mx and not self.layout.is_declared and tensor.shape == padded != tuple(shape):
            self.tensors[key] = self.read(key)[: shape[0], : shape[1]]
            self.places.pop(key, None)

    def check_codes(self, index: int = 0, count: int = 1) -> None:
        """Refuses NaN codes. It reads one of `count` ranks' share of the weights."""
        coded_keys = [
            key for key, each in self.tensors.items() if type(each) in (FileFp8Tensor, LazyFileFp8Tensor)
        ]  # MXFP4 has no NaN
        for key in coded_keys[index::count]:
            coded: Any = self.read(key)
            if not coded.is_meta and has_nan_codes(coded.parts.codes):
                check_codes(coded.matrix(), f"{key} in {self.where}")


def config_in(folder: Path | None) -> tuple[Any, Path | None]:
    """Returns the `quantization_config` of a folder, and the file that holds it."""
    for path in (folder / name for name in CONFIG_FILES if (folder / name).is_file()) if folder else ():
        content: Any = files.read_json(path)
        if path.name == CONFIG_FILES[0]:
            text = content.get("text_config")
            content = content.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
        if content:
            return content, path
    return None, None


def decoded_components(tensors: Mapping[str, Any], where: str, header: Mapping[str, str]) -> dict[str, Any]:
    """Decodes a single file that may hold a whole pipeline, whose text encoders have scales or none by themselves."""
    parts: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, each in tensors.items():
        parts[match[0] if (match := TEXT_ENCODER.match(key)) else ""][key] = each
    decoded: dict[str, Any] = {}
    for part in parts.values():
        file = ModelFiles((), part, where)
        file.header = dict(header)
        file.decode().check_codes()
        decoded |= file.tensors
    return decoded


def is_raw_fp8(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1 and tensor.dtype.is_signed


def holds_fp8(tensors: Mapping[str, Any]) -> bool:
    return any(isinstance(each, Tensor) and is_raw_fp8(each) for each in tensors.values())


def scale_keys(tensors: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the scales that stand beside weights of one byte."""
    weights = (key for key, each in tensors.items() if isinstance(each, Tensor) and each.element_size() == 1)
    stacks = [key.removesuffix("blocks") + "scales" for key in mxfp4.packed_keys(tensors) if key.endswith("blocks")]
    return [
        found for found in (*(name for key in weights for name in _beside(key, _SCALES)), *stacks) if found in tensors
    ]


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _beside(key: str, names: tuple[tuple[str, ...], tuple[str, ...]]) -> list[str]:
    in_layer = names[1] if _leaf(key) == "weight" else ()
    return [*(key + end for end in names[0]), *(key.removesuffix("weight") + leaf for leaf in in_layer)]


def _pop(tensors: dict[str, Any], keys: list[str]) -> tuple[str, Any]:
    found = [(key, tensors.pop(key)) for key in keys if key in tensors]
    return found[0] if found else (keys[0], None)


def _take(tensors: dict[str, Any], key: str, declared: ScaleLayout, is_scaled: bool, where: object) -> FileFp8Tensor:
    """Takes a weight's scales out of `tensors`, and returns them joined with its codes."""
    codes, (name, scale) = tensors[key], _pop(tensors, _beside(key, _SCALES))
    if scale is None and is_scaled and codes.dim() > 1:
        raise Error(f"{key} in {where} is in FP8, and its scale is missing. Download or export the model again.")
    is_e8m0 = scale is not None and _is_e8m0(scale)
    if scale is None:
        scale = torch.ones((), dtype=torch.float32, device=codes.device)
    scale = scale.view(E8M0) if is_e8m0 else _as_float(scale)
    if declared.stacks_by_column and codes.dim() == 3:
        scale = scale.reshape(len(scale), 1, -1)
    if not declared.is_declared and codes.dim() == 2 and scale.dim() == 3 and scale.shape[::2] == (len(codes), 1):
        groups = scale.shape[1]  # a single file's scales for runs of each row
        if groups > 1 and codes.shape[1] % groups == 0:
            declared = declared._replace(blocks=((1, codes.shape[1] // groups),))
    for layout in declared.blocks if codes.dim() > 1 else (PER_TENSOR,):
        if (block := _fitted(scale, codes, layout)) is not None:
            break
    else:
        raise Error(
            f"{name} in {where} has the shape {list(scale.shape)}, which does not fit a weight of {list(codes.shape)} "
            f"in blocks of {' or '.join(map(describe, declared.blocks))}. Blocks that start anew at each head are not "
            "supported: use the model's float release. If it has no such blocks, download or export it again."
        )
    input_name, static = _pop(tensors, _beside(key, _INPUT_SCALES))
    input_scale = None if static is None or static.is_meta else float(_as_float(static).max())
    parts = Scaled(codes, scale.reshape(grid(codes.shape, block)), block)
    is_finite = scale.is_meta or has_finite_scales(parts)
    if not (is_finite and 0 < (input_scale or 1) < math.inf):
        bad = input_name if is_finite else name
        raise Error(f"{bad} in {where} is negative, NaN or inf. Download or export the model again.")
    cast = (MX if is_e8m0 and layout == PER_GROUP else Cast(layout))._replace(dtype=codes.dtype)
    recipe = StorageRecipe(cast, None, input_scale or None, declared.input_bound)
    if cast.scale_dtype != E8M0:
        return FileFp8Tensor(parts, recipe)
    # As floats, the scales of an MXFP8 file would take an eighth of its size.
    form = codes.shape, block, codes.dtype
    return LazyFileFp8Tensor(codes, lambda raw: with_float_scales(parts._replace(codes=raw)), form, recipe)


def _is_e8m0(scale: Tensor) -> bool:
    return scale.element_size() == 1 and not is_raw_fp8(scale)


def _as_float(scale: Tensor) -> Tensor:
    return scales_as(scale.view(E8M0), torch.float32) if _is_e8m0(scale) else scale.to(torch.float32, copy=True)


def _fitted(scale: Tensor, codes: Tensor, layout: Block) -> tuple[int, ...] | None:
    """Returns the block, along every dimension, that gives the scales their shape but for dimensions of one."""
    for block in blocks_for(codes.dim(), layout):
        wanted = grid(codes.shape, block)
        is_alike = [n for n in scale.shape if n != 1] == [n for n in wanted if n != 1]
        if is_alike and (scale.dim() != codes.dim() or scale.shape == wanted):
            return block
    return None


def _drop_idle_scales(tensors: dict[str, Any], key: str, declared: ScaleLayout, where: object) -> None:
    """Drops the scales beside a float weight, or refuses the file if they would change its values."""
    name, scale = _pop(tensors, [each for each in _beside(key, _SCALES) if _leaf(each) != "scale"])
    if scale is None:
        return
    if not tensors[key].is_floating_point() or (declared.is_packed and (scale.float() != 1).any()):
        raise not_fp8(f"{key} in {where} is {tensors[key].dtype}, and yet has a scale, {name}")
    _pop(tensors, _beside(key, _INPUT_SCALES))


def describe(block: Block) -> str:
    return {PER_TENSOR: "a whole tensor", PER_ROW: "a row"}.get(block, f"{block[0]} x {block[1]}")


def _unpickled(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise Error(f"{path} is damaged, or holds objects that could run code. Use a safetensors file.") from error
    except (OSError, RuntimeError, EOFError) as error:
        raise Error(f"{path} is missing or truncated ({error}). Copy or download it again.") from error
    content = content.get("state_dict", content) if isinstance(content, dict) else content
    if not isinstance(content, dict) or not all(isinstance(each, Tensor) for each in content.values()):
        raise Error(f"{path} holds no state dict. Pass a file with a tensor under each name.")
    return content


def opened(paths: Sequence[Any] | None) -> ModelFiles | None:
    """Opens safetensors files that may be none of our business.

    On a fault, which the loader reports, it returns None.
    """
    try:
        return ModelFiles(paths) if paths and all(str(each).endswith(".safetensors") for each in paths) else None
    except Error:
        return None


def scales_would_be_dropped(model: nn.Module, file: ModelFiles) -> bool:
    """Returns whether a loader that knows of no quantization would drop the file's scales.

    A model that has layers of its own for those scales reads them.
    """
    return bool(scale_keys(file.raw)) and not any(map(_OWN_SCALE.search, model.state_dict()))
