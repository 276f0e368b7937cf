"""The op table, written once against (codes, scale, block) for every FP8 tensor class.

Views and copies are exact and stay FP8. Any other op computes on the dequantized values, and what it writes is
requantized. A rule returns NotImplemented to leave a call to that general way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8bridge._torch.dispatch import below_autograd, is_composite, written_arguments
from fp8bridge._torch.pytree import tree_leaves, tree_map
from fp8bridge.errors import UnsupportedOpError
from fp8bridge.kernels.scaling import Scaled
from fp8bridge.tensor import blocks, geometry, padding, subclass, views, writes
from fp8bridge.tensor.wrappers import (
    WRAPPERS,
    base_of,
    dequantized,
    is_fp8,
    is_view,
    reads_fp8,
    repack,
    unpack,
    with_layout,
)

aten = torch.ops.aten
Rule = Callable[..., Any]

_RULES: dict[str, Rule] = {}
_UPDATES = ("add_", "sub_", "addmm_", "_foreach_add_", "_foreach_sub_")


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if rule := _RULES.get(str(func)) or _RULES.get(str(func.overloadpacket)):
        out = rule(func, *args, **kwargs)
        return on_values(func, *args, **kwargs) if out is NotImplemented else out
    if is_composite(func):  # under inference_mode, ops such as linear and reshape arrive whole
        return func.decompose(*args, **kwargs)
    if (func.is_view or func is aten._unsafe_view.default) and reads_fp8(args[0]):
        # A view is an inference tensor exactly if its base is one.
        with torch.inference_mode(args[0].is_inference()), below_autograd():
            return views.apply(func, *args, **kwargs)
    if torch.Tag.inplace_view in func.tags and func is not aten.resize_as_.default:
        raise UnsupportedOpError(f"{func}, which changes a shape in place,")
    if func.namespace == "c10d":  # their schemas do not say what they write to
        raise UnsupportedOpError(func)
    return on_values(func, *args, **kwargs)


def on_values(func: Any, *args: Any, **kwargs: Any) -> Any:
    # A small update that is added in 16 bits is mostly lost before it is rounded to FP8.
    is_update = func.overloadpacket.__name__ in _UPDATES and all(map(reads_fp8, written_arguments(func, args, kwargs)))
    dtype = torch.float32 if is_update and all(each.itemsize <= 2 for each in tree_leaves(args[0])) else None
    floats = {id(each): (each, _values(each, dtype)) for each in tree_leaves((args, kwargs)) if reads_fp8(each)}

    def as_float(each: Any) -> Any:
        if id(each) in floats:
            return floats[id(each)][1]
        return each.to(dtype) if dtype and isinstance(each, Tensor) and each.is_floating_point() else each

    float_args, float_kwargs = tree_map(as_float, (args, kwargs))
    out = func(*float_args, **float_kwargs)
    written = [floats[id(each)] for each in written_arguments(func, args, kwargs) if id(each) in floats]
    for target, values in written:
        if values.shape != target.shape:
            raise UnsupportedOpError(f"{func}, which would change its shape,")
        writes.write(target, values, is_edit=True)
    targets = {id(values): target for target, values in written}
    return tree_map(lambda each: targets.get(id(each), each), out) if targets else out


def implements(names: str, namespace: str = "aten") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update({f"{namespace}.{name}": rule for name in names.split()})
        return rule

    return register


def _values(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """In the tensor's own order of dimensions, which the result of an op takes after."""
    values = dequantized(tensor, dtype)
    if tensor.is_contiguous() or is_view(tensor):
        return values
    return torch.empty_like(geometry.meta_twin(tensor), dtype=values.dtype, device=values.device).copy_(values)


@implements("clone _pin_memory _to_copy empty_like")
def _copy(func: Any, tensor: Tensor, *args: Any, **options: Any) -> Any:
    """Another float dtype, even one of eight bits, only changes what the tensor poses as."""
    dtype = options.get("dtype") or tensor.dtype
    is_temporary = subclass.is_temporary(func.overloadpacket in (aten.clone, aten.empty_like))
    if is_temporary or not dtype.is_floating_point or options.get("layout") not in (None, torch.strided):
        return NotImplemented
    order = options.get("memory_format") or torch.preserve_format
    wanted = torch.empty_like(geometry.meta_twin(tensor), dtype=dtype, memory_format=order)
    on_parts = {name: value for name, value in options.items() if name not in ("dtype", "memory_format")}
    if is_view(tensor):
        base = base_of(tensor)
        shows_all = (tensor.dtype, tensor.numel(), tensor.stride()) == (base.dtype, base.numel(), wanted.stride())
        if not shows_all or geometry.of(base).end != geometry.of(tensor).end:
            return NotImplemented
        return views.view(_copy(func, base, *args, **options | {"memory_format": None}), wanted)
    if func is aten._pin_memory.default:
        on_parts = {}
    elif wanted.stride() != tensor.stride() and wanted.is_contiguous():
        on_parts["memory_format"] = torch.contiguous_format
    codes, scale, block = unpack(tensor)
    matrix = Scaled(func(codes, *args, **on_parts), func(scale, *args, **on_parts), block)
    if func.overloadpacket is aten.empty_like:
        blocks.clear(matrix)  # a write to one part reads the others that share its scale
    return padding.keep_notes(with_layout(repack(matrix, tensor, dtype, tensor.shape), wanted.stride()), tensor)


@implements("is_pinned")
def _is_pinned(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
    return all(func(part, *args, **kwargs) for part in unpack(base_of(tensor))[:2])


@implements("record_stream")
def _record_stream(func: Any, tensor: Tensor, stream: Any) -> None:
    for part in unpack(base_of(tensor))[:2]:
        func(part, stream)


@implements("new_zeros new_empty new_ones new_full new_empty_strided")
def _new(func: Any, tensor: Tensor, size: Sequence[int], *args: Any, **options: Any) -> Any:
    matrix = unpack(base_of(tensor))
    if func is aten.new_zeros.default and padding.is_by_fsdp() and is_fp8(tensor):
        along = views.matrix_dim(tensor, 0)
        rows, columns = (size[0], size[1]) if len(size) == 2 or along is None else (size[0] * along[1], None)
        out = repack(blocks.zeros(matrix, rows, columns or matrix.codes.shape[1]), tensor, shape=size)
        setattr(padding.keep_notes(out, tensor), padding.PADDED_ROWS, rows)
        return out
    return func(matrix.scale, size, *args, **options | {"dtype": options.get("dtype") or tensor.dtype})


@implements("cat.default")
def _cat(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if subclass.is_temporary(False) or not all(map(is_fp8, tensors)):
        return NotImplemented
    kinds = {(type(part), unpack(part).codes.dtype, unpack(part).scale.dtype, part.dtype) for part in tensors}
    wanted = func([geometry.meta_twin(part) for part in tensors], dim)
    places = {views.matrix_dim(part, dim) for part in tensors}
    if len(kinds) > 1 or len(places) > 1 or (along := places.pop()) is None:
        return NotImplemented
    filled = [unpack(part) for part in tensors if part.shape[dim]] or [unpack(tensors[0])]
    return with_layout(repack(blocks.join(filled, along[0]), tensors[0], shape=wanted.shape), wanted.stride())


@implements("constant_pad_nd")
def _pad(func: Any, tensor: Tensor, margins: Sequence[int], value: float = 0) -> Any:
    """Zeros at the end of one dimension, as DTensor pads an uneven shard, keep it FP8."""
    grown = [index for index, margin in enumerate(margins) if margin] or [2 * tensor.dim() - 1]
    if value or len(grown) > 1 or grown[0] % 2 == 0 or min(margins, default=0) < 0:
        return NotImplemented
    dim = tensor.dim() - 1 - grown[0] // 2
    if subclass.is_temporary(False) or is_view(tensor) or (along := views.matrix_dim(tensor, dim)) is None:
        return NotImplemented
    shape = [size + sum(margins) * (index == dim) for index, size in enumerate(tensor.shape)]
    matrix = unpack(tensor).t() if along[0] else unpack(tensor)
    codes, scale, block = blocks.pad_rows(matrix, shape[dim] * along[1])
    padded = Scaled(codes.clone() if codes is matrix.codes else codes, scale.clone(), block)
    return repack(padded.t() if along[0] else padded, tensor, shape=shape)


@implements("embedding.default")
def _embedding(func: Any, weight: Tensor, indices: Tensor, *gradient_options: Any) -> Any:
    if not is_fp8(weight) or unpack(weight).codes.shape != weight.shape:
        return NotImplemented
    rows = WRAPPERS[type(weight)].dequantize(blocks.pick(unpack(weight), 0, indices.reshape(-1)), weight.dtype)
    return rows.reshape(*indices.shape, weight.shape[1])


@implements("dequantize.self")
def _dequantize(func: Any, tensor: Tensor) -> Tensor:
    return dequantized(tensor)


@implements("copy_.default")
def _write(func: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not reads_fp8(target):
        return NotImplemented
    if source is not target:
        writes.write(target, source)
    return target
