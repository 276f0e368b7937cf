"""The ways in which published files hold FP8. In all of them, a value is its code times its scale."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge.adapters import file_conventions as backends
from fp8bridge.errors import Error
from fp8bridge.formats.coded import Coded, Scaling, grid
from fp8bridge.kernels.formats import E8M0, PER_GROUP, PER_ROW, PER_STRIP, PER_TENSOR, PER_TILE, WHOLE, Block, scales_as
from fp8bridge.tensor.recipes import STORAGE

OWN_METHOD = "fp8bridge"
USUAL_BLOCKS = (PER_TENSOR, PER_ROW, PER_TILE, PER_STRIP)

# After a weight's key, and after the name of its layer.
_SCALES = (
    ("_scale_inv", "_scale", "_weight_scale"),
    ("scale", "qscale_weight", "scale_weight", backends.COMPRESSED_SCALE),
)
_INPUT_SCALES = (("_input_scale", "_activation_scale"), ("input_scale", "activation_scale", "scale_input"))
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
# Markers, and the scales of an FP8 cache or output, which stay float here.
_UNUSED = {
    "comfy_quant",
    "scaled_fp8",
    "input_scale_ub",
    "output_scale",
    *(f"{n}_scale" for n in ("q", "k", "v", "kv")),
}
_NOT_FP8 = {"weight_scale_2", "weight_packed", "weight_global_scale", "qweight", "pre_quant_scale", "weight_g_idx"}
_REMEDY = "fp8bridge reads float and FP8 weights. Use the model's float or FP8 release."


class Convention(NamedTuple):
    method: str | None = None  # None: no config names one, as for a single file
    blocks: tuple[Block, ...] = USUAL_BLOCKS  # a weight's scales may have any of these
    is_packed: bool = True  # else the weights are still float, beside the scales that they would get


def is_raw_fp8(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1 and tensor.dtype.is_signed


def of(config: Mapping[str, Any] | None, where: object) -> Convention:
    """From a `quantization_config`. It refuses what is not FP8."""
    if not config:
        return Convention()
    method = config.get("quant_method") or (backends.BY_ALGORITHM if backends.algorithms(config) else None)
    method = str(getattr(method, "value", method))
    if method == "fp8" and config.get("expert_dtype", "fp8") == "fp8":
        size = config.get("weight_block_size")
        return Convention(method, ((size[0], size[1]),) if size else USUAL_BLOCKS[:3])
    if method == "mxfp8" and config.get("expert_dtype", "fp8") == "fp8":
        return Convention(method, (PER_GROUP,))
    if method == "compressed-tensors":
        return _compressed_tensors(config, where)
    if method == backends.BY_ALGORITHM:
        if others := backends.algorithms(config) - backends.ALGORITHMS.keys():
            raise Error(f"{where} is quantized to {min(others)}. {_REMEDY}")
        return Convention(method, tuple(backends.ALGORITHMS[each] for each in sorted(backends.algorithms(config))))
    if method == OWN_METHOD:  # the recipe's comes first, because a small weight's one scale fits several
        return Convention(
            method,
            (
                *(each.weight.block for name, each in STORAGE.items() if name == config.get("recipe")),
                *USUAL_BLOCKS,
                PER_GROUP,
            ),
        )
    if method in ("fbgemm_fp8", backends.BY_HEADER):
        return Convention(method, (PER_ROW,) if method == "fbgemm_fp8" else USUAL_BLOCKS)
    experts = f", and has {config['expert_dtype']} experts" if method in ("fp8", "mxfp8") else ""
    raise Error(f"{where} is quantized by {method}{experts}. {_REMEDY}")


def _compressed_tensors(config: Mapping[str, Any], where: object) -> Convention:
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Error(f"{where} has a transform_config or a sparsity_config, which change its weights. {_REMEDY}")
    blocks = []
    for weights in filter(None, (each.get("weights") for each in (config.get("config_groups") or {}).values())):
        if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
            raise Error(f"{where} is quantized to {weights.get('type')}{weights.get('num_bits')}. {_REMEDY}")
        if size := weights.get("block_structure"):
            height, width = map(int, size.split("x") if isinstance(size, str) else size)
        else:
            height, width = int(weights.get("strategy") not in ("tensor", None)), weights.get("group_size") or WHOLE
        blocks.append((height, max(width, WHOLE)))
    is_packed = config.get("quantization_status", "compressed") == "compressed"
    return Convention("compressed-tensors", tuple(blocks), is_packed)


def holds_fp8(tensors: Mapping[str, Any]) -> bool:
    return any(isinstance(each, Tensor) and is_raw_fp8(each) for each in tensors.values())


def scale_keys(tensors: Mapping[str, Any]) -> list[str]:
    """The keys of the scales that stand beside weights of one byte."""
    weights = (key for key, each in tensors.items() if isinstance(each, Tensor) and each.element_size() == 1)
    return [found for key in weights for found in _beside(key, _SCALES) if found in tensors]


def decode(
    tensors: Mapping[str, Any], convention: Convention, header: Mapping[str, str], where: object
) -> tuple[dict[str, Any], dict[str, str]]:
    """Joins each FP8 weight and its scales into one `Coded`. Also returns the keys in the file that differ."""
    rest, keys, blocks = dict(tensors), {}, {}
    for name, (cls, parts, block) in backends.flattened_tensors(header).items():
        if block is None or parts.keys() != {"qdata", "scale"}:
            raise Error(f"{name} in {where} is a {cls}. {_REMEDY}")
        rest |= {
            name + end: rest.pop(key) for end, key in zip(("", "_scale"), parts.values(), strict=True) if key in rest
        }
        keys[name], blocks[name] = parts["qdata"], block
    is_scaled = bool(convention.method or scale_keys(rest) or any(key.endswith("scaled_fp8") for key in rest))
    if not (is_scaled or holds_fp8(rest)):
        return rest, keys
    _check_is_fp8(rest, where)
    rest = _with_typed_codes(rest, header, where)
    for key in [key for key, each in rest.items() if isinstance(each, Tensor) and _leaf(key) not in _UNUSED]:
        if key in rest and is_raw_fp8(rest[key]) and not key.endswith(("_scale", "_scale_inv")):
            own = convention._replace(blocks=_as_declared(blocks[key], rest[key])) if key in blocks else convention
            rest[key] = _take(rest, key, own, is_scaled, where)
        elif key in rest and _leaf(key) == "weight" and rest[key].dim() > 1:
            _drop_idle_scales(rest, key, convention, where)
    return {key: each for key, each in rest.items() if _leaf(key) not in (*_UNUSED, *_ZERO_POINTS)}, keys


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _beside(key: str, names: tuple[tuple[str, ...], tuple[str, ...]]) -> list[str]:
    in_layer = names[1] if _leaf(key) == "weight" else ()
    return [*(key + end for end in names[0]), *(key.removesuffix("weight") + leaf for leaf in in_layer)]


def _pop(tensors: dict[str, Any], keys: list[str]) -> tuple[str, Any]:
    found = [(key, tensors.pop(key)) for key in keys if key in tensors]
    return found[0] if found else (keys[0], None)


def _check_is_fp8(tensors: Mapping[str, Any], where: object) -> None:
    for key, tensor in tensors.items():
        if _leaf(key) in _NOT_FP8 or (_leaf(key) in _ZERO_POINTS and tensor.float().any()):
            raise Error(f"{where} has {key}, so it is not plain FP8. {_REMEDY}")


def _with_typed_codes(tensors: dict[str, Any], header: Mapping[str, str], where: object) -> dict[str, Any]:
    """ComfyUI names each layer's format, and may save its codes as bytes."""
    try:
        layers = json.loads(header.get("_quantization_metadata", "{}")).get("layers", {})
        notes = {key.removesuffix(".comfy_quant"): each for key, each in tensors.items() if _leaf(key) == "comfy_quant"}
        layers |= {layer: json.loads(bytes(each.tolist())) for layer, each in notes.items()}
    except ValueError as error:
        raise Error(f"The notes on quantization in {where} are damaged ({error}). Download it again.") from error
    for layer, about in layers.items():
        name = about.get("format") if isinstance(about, dict) else about
        if name not in ("float8_e4m3fn", "float8_e5m2"):
            raise Error(f"{layer} in {where} is quantized to {name}. {_REMEDY}")
        for key in (f"{layer}.weight", f"model.diffusion_model.{layer}.weight"):
            if key in tensors and tensors[key].dtype == torch.uint8:
                tensors[key] = tensors[key].view(getattr(torch, name))
    return tensors


def _as_declared(sizes: Block, codes: Tensor) -> tuple[Block, ...]:
    """A header gives sizes, in which a whole dimension has no sign of its own."""
    height, width = (
        WHOLE if extent in (size, -1) else extent for extent, size in zip(sizes, codes.shape[-2:], strict=True)
    )
    return (PER_TILE if sizes == PER_TILE else (height, width),)


def _take(tensors: dict[str, Any], key: str, convention: Convention, is_scaled: bool, where: object) -> Coded:
    """Takes a weight's scales out of `tensors`."""
    codes, (name, scale) = tensors[key], _pop(tensors, _beside(key, _SCALES))
    if scale is None and is_scaled and codes.dim() > 1:
        raise Error(f"{key} in {where} is in FP8, and its scale is missing. Download or export the model again.")
    is_e8m0 = scale is not None and _is_e8m0(scale)
    scale = torch.ones((), device=codes.device) if scale is None else _as_float(scale)
    if convention.method == "fbgemm_fp8" and codes.dim() == 3:  # one for each column, whatever shape they are given
        scale = scale.reshape(len(scale), 1, -1)
    for layout in convention.blocks if codes.dim() > 1 else (PER_TENSOR,):
        if (block := _fitted(scale, codes, layout)) is not None:
            break
    else:
        raise Error(
            f"{name} in {where} has the shape {list(scale.shape)}, which does not fit a weight of {list(codes.shape)} "
            f"in blocks of {' or '.join(map(describe, convention.blocks))}. Download or export the model again."
        )
    input_name, static = _pop(tensors, _beside(key, _INPUT_SCALES))
    input_scale = None if static is None or static.is_meta else float(_as_float(static).max())
    if not (scale.is_meta or scale.isfinite().all()) or not 0 < (input_scale or 1) < math.inf:
        bad = input_name if scale.isfinite().all() else name
        raise Error(f"{bad} in {where} is negative, NaN or inf. Download or export the model again.")
    scaling = Scaling(layout, input_scale or None, is_e8m0 and layout == PER_GROUP)
    return Coded(codes, scale.reshape(grid(codes.shape, block)), block, scaling)


def _is_e8m0(scale: Tensor) -> bool:
    return scale.element_size() == 1 and not is_raw_fp8(scale)


def _as_float(scale: Tensor) -> Tensor:
    return scales_as(scale.view(E8M0), torch.float32) if _is_e8m0(scale) else scale.to(torch.float32, copy=True)


def blocks_for(dims: int, layout: Block) -> list[tuple[int, ...]]:
    """What a matrix's block can mean for a tensor of that many dimensions: a stack, say, or a convolution's weight."""
    choices: list[tuple[int, ...]] = [(WHOLE,) * dims] if layout == PER_TENSOR else []
    choices += [(1, *layout)[-dims:]] if dims in (2, 3) else []
    if dims > 2 and layout == PER_ROW:
        choices += [(1, *(WHOLE,) * (dims - 1)), *[(1, WHOLE, 1)] * (dims == 3)]
    return choices


def _fitted(scale: Tensor, codes: Tensor, layout: Block) -> tuple[int, ...] | None:
    """The block, along every dimension, under which the scales have their shape but for dimensions of one."""
    for block in blocks_for(codes.dim(), layout):
        wanted = grid(codes.shape, block)
        is_alike = [n for n in scale.shape if n != 1] == [n for n in wanted if n != 1]
        if is_alike and (scale.dim() != codes.dim() or scale.shape == wanted):
            return block
    return None


def _drop_idle_scales(tensors: dict[str, Any], key: str, convention: Convention, where: object) -> None:
    """Of a weight that is not in FP8."""
    name, scale = _pop(tensors, [each for each in _beside(key, _SCALES) if _leaf(each) != "scale"])
    if scale is None:
        return
    if not tensors[key].is_floating_point() or (convention.is_packed and (scale.float() != 1).any()):
        raise Error(f"{key} in {where} is {tensors[key].dtype}, and yet has a scale, {name}. {_REMEDY}")
    _pop(tensors, _beside(key, _INPUT_SCALES))


def describe(block: Block) -> str:
    return {PER_TENSOR: "a whole tensor", PER_ROW: "a row"}.get(block, f"{block[0]} x {block[1]}")
