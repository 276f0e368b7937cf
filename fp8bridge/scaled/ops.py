"""The op table, written once against (codes, scale, block) for every FP8 tensor class.

Ops that only move data are exact, ops that read compute on the dequantized values, and ops that write requantize.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fp8bridge.errors import Error
from fp8bridge.kernels.formats import FLOAT_DTYPES, Scaled
from fp8bridge.scaled import backward, blocks, gathering, stored, writes
from fp8bridge.scaled.gathering import PADDED_ROWS
from fp8bridge.scaled.wrappers import WRAPPERS, dequantized, is_fp8, repack, unpack

aten = torch.ops.aten
Handler = Callable[..., Any]

_TABLE: dict[str, Handler] = {}


class UnsupportedOpError(Error, NotImplementedError):
    def __init__(self, what: object) -> None:
        super().__init__(
            f"{what} is not supported on an FP8 tensor. Call .dequantize() on it first, "
            "or pass its layer to prepare() in skip=."
        )


def handler(func: Any) -> Handler | None:
    found = _TABLE.get(str(func)) or _TABLE.get(str(func.overloadpacket))
    if found is None and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
        return _decompose  # under inference_mode, ops such as linear and reshape arrive whole
    if found is None and torch.Tag.pointwise in func.tags:
        return _on_values
    return found


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    found = handler(func)
    if found is None:
        raise UnsupportedOpError(func)
    if found is _decompose or not func.is_view:
        return found(func, *args, **kwargs)
    # A view is an inference tensor exactly if its base is one.
    with torch.inference_mode(args[0].is_inference()), torch._C._AutoDispatchBelowADInplaceOrView():
        return found(func, *args, **kwargs)


def _decompose(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func.decompose(*args, **kwargs)


def _implements(names: str, namespace: str = "aten") -> Callable[[Handler], Handler]:
    def register(found: Handler) -> Handler:
        _TABLE.update({f"{namespace}.{name}": found for name in names.split()})
        return found

    return register


def _matrix(func: Any, tensor: Tensor) -> Scaled:
    matrix = unpack(tensor)
    if matrix.codes.shape != tensor.shape:
        raise UnsupportedOpError(f"{func} after a reshape")
    return matrix


def _reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if tuple(shape) == tensor.shape else WRAPPERS[type(tensor)].reshape(tensor, shape)


def _keep_notes(out: Tensor, source: Tensor) -> Tensor:
    vars(out).update({name: vars(source)[name] for name in gathering.SHARD_NOTES if name in vars(source)})
    return out


def _map_parts(tensor: Tensor, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Tensor:
    codes, scale, block = unpack(tensor)
    return _keep_notes(
        _reshaped(repack(Scaled(change(codes), change(scale), block), tensor, dtype), tensor.shape), tensor
    )


@_implements("detach alias")
def _alias(func: Any, tensor: Tensor) -> Tensor:
    return _map_parts(tensor, func)


@_implements("clone _pin_memory")
def _copy_parts(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _map_parts(tensor, lambda part: func(part, *args, **kwargs))


@_implements("is_pinned")
def _is_pinned(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
    return all(func(part, *args, **kwargs) for part in unpack(tensor)[:2])


@_implements("_to_copy empty_like")
def _convert(func: Any, tensor: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Another float dtype only changes what the tensor poses as."""
    if dtype not in (None, torch.float64, *FLOAT_DTYPES):
        return func(dequantized(tensor), dtype=dtype, **options)
    return _map_parts(tensor, lambda part: func(part, **options), dtype)


@_implements("new_zeros new_empty")
def _new_zeros(func: Any, tensor: Tensor, size: Sequence[int], **options: Any) -> Any:
    """FSDP's padded buffer for a shard. Anyone else wants a float tensor, for a state or a sum, and gets one."""
    matrix, dtype = unpack(tensor), options.get("dtype") or tensor.dtype
    if len(size) != 2 or not gathering.called_by_fsdp():
        return func(matrix.scale, size, **options | {"dtype": dtype})
    out = _keep_notes(repack(blocks.zeros(matrix, size[0], size[1]), tensor), tensor)
    setattr(out, PADDED_ROWS, size[0])
    return out


@_implements("t transpose permute")
def _transpose(func: Any, tensor: Tensor, *args: Any) -> Tensor:
    matrix = _matrix(func, tensor)
    swapped = func(torch.empty((1, 2), device="meta"), *args).shape[0] == 2
    return repack(matrix.t() if swapped else matrix, tensor)


@_implements("view.default _unsafe_view unsqueeze squeeze")
def _view(func: Any, tensor: Tensor, *args: Any) -> Tensor:
    return _reshaped(_alias(aten.alias.default, tensor), func(torch.empty(tensor.shape, device="meta"), *args).shape)


@_implements("expand")
def _expand(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A real broadcast cannot be written to, so a float copy will do."""
    shape = func(torch.empty(tensor.shape, device="meta"), *args, **kwargs).shape
    return (
        _view(aten.view.default, tensor, shape)
        if shape.numel() == tensor.numel()
        else dequantized(tensor).expand(shape)
    )


@_implements("slice")
def _slice(
    func: Any, tensor: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    matrix = _matrix(func, tensor)
    start, end, _ = slice(start, end).indices(tensor.shape[dim])
    part = blocks.cut(matrix, dim % 2, start, max(start, end), step)
    writes.remember_slice(matrix, part)
    out = repack(part, tensor)
    return _keep_notes(out, tensor) if dim % 2 == 0 and start == 0 else out


@_implements("select")
def _select(func: Any, tensor: Tensor, dim: int, index: int) -> Tensor:
    start = range(tensor.shape[dim])[index]
    line = _slice(func, tensor, dim, start, start + 1)
    return _reshaped(line, (line.numel(),))


@_implements("split.Tensor split_with_sizes")
def _split(func: Any, tensor: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    parts, start = [], 0
    if isinstance(sizes, int) and sizes < tensor.shape[dim]:
        # Equal chunks get equal blocks, so that ranks can exchange them.
        matrix = _matrix(func, tensor)
        refined = blocks.for_chunks(matrix, dim % 2, sizes)
        writes.remember_slice(matrix, refined)
        tensor = repack(refined, tensor)
    for part in func(torch.empty(tensor.shape, device="meta"), sizes, dim):
        parts.append(_slice(func, tensor, dim, start, start + part.shape[dim]))
        start += part.shape[dim]
    return parts


@_implements("as_strided")
def _as_strided(
    func: Any, tensor: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Any:
    """Only as FSDP uses it, to drop the padding."""
    columns = tensor.shape[-1]
    if offset or len(size) != 2 or size[0] > tensor.shape[0] or (size[1], *stride) != (columns, columns, 1):
        raise UnsupportedOpError(func)
    return _slice(func, tensor, 0, 0, size[0])


@_implements("cat.default")
def _cat(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    kinds = {(type(part), unpack(part).codes.dtype, part.dtype) if is_fp8(part) else None for part in tensors}
    if len(kinds) > 1 or any(unpack(part).codes.shape != part.shape for part in tensors):
        return _on_values(func, tensors, dim)
    filled = [unpack(part) for part in tensors if part.shape[dim]] or [unpack(tensors[0])]
    return repack(blocks.join(filled, dim % 2), tensors[0])


@_implements("constant_pad_nd")
def _pad(func: Any, tensor: Tensor, margins: Sequence[int], value: float = 0) -> Any:
    left, right, top, bottom = (*margins, 0, 0)[:4]
    if (
        value
        or left
        or top
        or min(right, bottom) < 0
        or (right and bottom)
        or unpack(tensor).codes.shape != tensor.shape
    ):
        return _on_values(func, tensor, margins, value)
    if right:
        return repack(blocks.pad_rows(unpack(tensor).t(), tensor.shape[1] + right).t(), tensor)
    return repack(blocks.pad_rows(unpack(tensor), tensor.shape[0] + bottom), tensor)


@_implements("embedding.default")
def _embedding(func: Any, weight: Tensor, indices: Tensor, *gradient_options: Any) -> Tensor:
    rows = WRAPPERS[type(weight)].dequantize(blocks.pick_rows(_matrix(func, weight), indices.reshape(-1)), weight.dtype)
    return rows.reshape(*indices.shape, weight.shape[1])


@_implements("dequantize.self")
def _dequantize(func: Any, tensor: Tensor) -> Tensor:
    return dequantized(tensor)


@_implements("copy_.default")
def _copy(func: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if is_fp8(target):
        writes.write(target, source)
        return target
    return target.copy_(dequantized(source), non_blocking)


@_implements(
    "sum mean amax amin max min aminmax argmax argmin any all std var norm linalg_vector_norm count_nonzero equal "
    "allclose isclose index index_select gather stack repeat flip sort topk mv bmm _local_scalar_dense "
    "zeros_like ones_like full_like rand_like randn_like new_ones new_full "
    "zero_ fill_ masked_fill_ index_put_ addmm_ normal_ uniform_"
)
def _on_values(func: Any, *args: Any, **kwargs: Any) -> Any:
    if any(is_fp8(value) for name, value in kwargs.items() if name == "out"):
        raise UnsupportedOpError(f"{func} with out=")
    float_args, float_kwargs = tree_map(lambda value: dequantized(value) if is_fp8(value) else value, (args, kwargs))
    out = func(*float_args, **float_kwargs)
    if is_fp8(args[0]) and func._schema.arguments[0].alias_info is not None:
        if func.overloadpacket in (aten.add_, aten.sub_, aten.addmm_):
            writes.update(args[0], out)
        else:
            writes.write(args[0], out)
        return args[0]
    return out


@_implements("mm.default addmm.default")
def _multiply(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Reached from inside torch's own functions, as in `nn.MultiheadAttention`. torch records the gradient."""
    if backward.is_running() and not torch.is_grad_enabled():
        return _on_values(func, *args, **kwargs)  # in the backward: a gradient does not get the activation's cast
    with torch.no_grad():
        return stored.PRODUCTS[torch.mm if func is aten.mm.default else torch.addmm](*args, **kwargs)


@_implements("all_gather_into_tensor", "_c10d_functional")
def _all_gather(func: Any, shard: Tensor, *group: Any) -> Tensor:
    def gather(part: Tensor) -> Any:
        return torch.ops._c10d_functional.wait_tensor(func(part, *group))

    matrix = _matrix(func, shard)
    if type(matrix.codes) is Tensor and not matrix.codes.is_meta:
        # Uneven shards on two mesh dimensions are cut differently on each rank, and unequal sizes would hang.
        heights, widths = gather(torch.tensor([matrix.block], device=shard.device)).t().tolist()
        matrix = blocks.refine(matrix, (math.gcd(*heights), math.gcd(*widths)))
    sent = gathering.to_send(repack(matrix, shard))
    codes, scale = map(gather, sent[:2])
    return gathering.received(shard, codes, scale, (shard.shape[0], sent.block), shard.dtype)


@_implements("broadcast_", "c10d")
def _broadcast(func: Any, tensors: Sequence[Tensor], *args: Any) -> tuple[Sequence[Tensor], Any]:
    return tensors, gathering.receive(tensors[0], [], lambda into, _: func([into], *args)[1])


@_implements("scatter_", "c10d")
def _scatter(func: Any, tensors: Sequence[Tensor], sources: Any, *args: Any) -> tuple[Sequence[Tensor], Any]:
    def exchange(into: Tensor, parts: list[Tensor]) -> Any:
        return func([into], [parts] if parts else [], *args)[1]

    return tensors, gathering.receive(tensors[0], sources[0] if sources else [], exchange)


@_implements("wait_tensor _wrap_tensor_autograd", "_c10d_functional")
def _already_gathered(func: Any, tensor: Tensor) -> Tensor:
    return _map_parts(tensor, aten.alias.default)
