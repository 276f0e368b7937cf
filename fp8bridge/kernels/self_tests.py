"""Each kind of kernel against the reference, on a small input. `proofs` runs these on a GPU, and so does `doctor`.

The inputs have the traps: no tile divides their sizes, one expert is empty, and
some tokens belong to none. Within that, they are miniatures of the real call's.
Rows and columns differ in magnitude, so that a scale in the wrong place shows.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge.kernels import devices, miniatures, ops, reference
from fp8bridge.kernels.miniatures import DENSE, Miniature
from fp8bridge.kernels.scaling import (
    ALIGNMENT,
    BLOCK_WIDTH,
    E4M3,
    FEW_TOKENS,
    PER_ROW,
    PER_STRIP,
    WHOLE,
    Block,
    Cast,
    Scaled,
    Shard,
    Stack,
    pad_codes,
    round_up,
)

ROWS, COLUMNS, RAGGED_INNER = 132, 144, 656
_SPLIT_INNER = 4096  # long enough for the weight-only kernel to split it among programs
# For up to so many rows or outputs, a self-test's size that gets the same tiles.
_ROWS = {16: 15, 32: 31, 64: 63, 256: ROWS, 1024: 1024, torch.inf: 1028}
_COLUMNS = {2048: COLUMNS, 8192: 2064, torch.inf: 8208}
_COUNTS = {False: (3, 0, 9), True: (131, 0, 21)}  # of each expert's tokens, for few and for many
_UNROUTED = 5
_SHORTEST_LINE, _LINE_FACTOR = (
    8,
    3,
)  # one row or column may be off by more than the whole, and a few values by any share
_ROUNDING = {torch.float32: 1e-5, torch.bfloat16: 6e-3, torch.float16: 1e-3}  # of one result, in relative L2
_TENSOR_CORES = 6e-3  # they add with fewer bits, and may read fp32 as tf32


class MismatchError(Exception):
    pass


def sizes_like(rows: int, columns: int, inner: int, is_float: bool) -> tuple[int, int, int]:
    """Returns the small sizes at which a matmul's self-test gets the same tiles as a call of these sizes."""
    rows = next(size for most, size in _ROWS.items() if rows <= most)
    least = next(size for most, size in _COLUMNS.items() if columns <= most) if is_float else COLUMNS
    may_split = is_float and rows <= ROWS and least < max(_COLUMNS.values())
    small = miniatures.inner_size(inner, _SPLIT_INNER) if may_split else miniatures.inner_size(inner)
    return rows, miniatures.size(columns, least), small


def strides_like(a: Tensor, b: Tensor, sizes: tuple[int, int, int]) -> tuple[Any, ...]:
    """Returns the strides of the two operands of a matmul's self-test."""
    rows, columns, inner = sizes
    return miniatures.of(a, rows, inner)[1], miniatures.of(b, columns, inner)[1]


def matmul(
    kernel: Any, device: torch.device, a: Cast | torch.dtype, b: Cast, bias: torch.dtype | None, dtype: torch.dtype,
    fast: bool, sizes: tuple[int, int, int], strides: tuple[Any, ...] | None = None,
) -> None:  # fmt: skip
    """Compares a matmul kernel with the reference. `a` is a dtype if that operand is float."""
    rows, columns, inner = sizes
    left, right = _operand(rows, inner, a), reference.quantize(_values(columns, inner, seed=1) / 32, b)
    if strides is not None:
        left, right = _laid_out(left, strides[0]), _laid_out(right, strides[1])
    addend = None if bias is None else _values(1, columns, bias)[0]
    operands = _on(device, left), _on(device, right), _on(device, addend)
    run = kernel.plan(*operands, dtype, fast) or (lambda *each: kernel.multiply(*each, dtype, fast))
    want = reference.matmul(left, right, addend, torch.float32)
    for _ in range(2):  # the second launch goes round Triton
        _close(run(*operands), want, device)


def quantize(
    device: torch.device, cast: Cast, source: torch.dtype, dtype: torch.dtype, plain: bool, transposed: bool,
    like: Miniature = DENSE, align: int = ALIGNMENT, shared_dim: int | None = None,
) -> None:  # fmt: skip
    """Compares the cast of a `source` matrix, read as `dtype`, with the reference. An FP8 source has row scales."""
    x = _like(like, Cast(PER_ROW) if source == E4M3 else source)
    floats = reference.dequantize(x, dtype) if isinstance(x, Scaled) else x.to(dtype)
    inputs = _on(device, x)[:2] if isinstance(x, Scaled) else (_on(device, x),)
    options: tuple[Any, ...] = () if source == dtype else (dtype,)
    if shared_dim is not None:  # with no other rank to ask
        options, inputs = (dtype, (shared_dim, like[0][shared_dim])), (*(*inputs, None)[:2], lambda parts: None)
    run = _kernels(device).plan_quantize(inputs[0], cast, plain, transposed, align, *options)
    for got, want in zip(run(*inputs), reference.operands(floats, cast, plain, transposed, align), strict=True):
        _same(got[:2], want[:2])


def quantize_product(device: torch.device, cast: Cast, dtype: torch.dtype, like: Miniature = DENSE) -> None:
    x, factors = _like(like, dtype), _values(1, like[0][1], seed=1)[0]
    got = _kernels(device).quantize_product(_on(device, x), _on(device, factors), cast)
    _same(got[:2], reference.quantize(x.float() * factors, cast)[:2])


def encode(
    device: torch.device, cast: Cast, source: torch.dtype, dtype: torch.dtype, like: Miniature = DENSE, align: int = 1
) -> None:
    x = _like(like, source)
    amax = 3 * reference.block_amax(x, cast.block)
    got = _kernels(device).encode(_on(device, x), _on(device, amax), cast, align, dtype)
    _same(got[:2], reference.quantize(x.to(dtype), cast, align, amax)[:2])


def dequantize(device: torch.device, cast: Cast, dtype: torch.dtype, like: Miniature = DENSE) -> None:
    matrix = _like(like, cast)
    _same([_kernels(device).dequantize(_on(device, matrix), dtype)], [reference.dequantize(matrix, dtype)])


def row_major(device: torch.device, like: Miniature = DENSE, align: int = ALIGNMENT) -> None:
    codes = _like(like, Cast(PER_ROW)).codes
    width = round_up(codes.shape[1], align)
    _same([_kernels(device).row_major(_on(device, codes), width)], [pad_codes(codes, len(codes), width)])


def measure(device: torch.device, block: Block, source: torch.dtype, dtype: torch.dtype) -> None:
    for columns in (RAGGED_INNER, RAGGED_INNER + 3):  # the kernel is compiled for aligned shards, and for others
        whole = _values(COLUMNS, columns, source)
        want = reference.block_amax(whole.to(dtype), block)
        got, grid = torch.zeros(want.numel(), dtype=torch.int32, device=device), (want.shape[0], want.shape[1])
        shards = [Shard(_on(device, whole[:48]), (0, 0), grid, 0), Shard(_on(device, whole[48:]), (48, 0), grid, 0)]
        _kernels(device).amax.of_shards(shards, block, dtype, got)
        _same([got], [want.flatten().view(torch.int32)])


def quantize_stack(
    device: torch.device, cast: Cast, dtype: torch.dtype, plain: bool, transposed: bool, like: Miniature | None = None
) -> None:
    (count, rows, columns), strides = like or ((3, COLUMNS, 272), (COLUMNS * 272, 272, 1))
    weights = miniatures.laid_out(_values(count * rows, columns, dtype).view(count, rows, columns), strides)
    placed = _on(device, weights)
    stacks = _kernels(device).plan_quantize(placed, cast, plain, transposed, 1)(placed)
    for index, expert in enumerate(weights):
        for got, want in zip(stacks, reference.operands(expert, cast, plain, transposed, 1), strict=True):
            _same((got.codes[index], got.scale[index]), want[:2])


def quantize_groups(
    device: torch.device, cast: Cast, dtype: torch.dtype, plain: bool, transposed: bool, gathers: bool, scales: bool,
    experts: int = 3, width: int = COLUMNS,
) -> None:  # fmt: skip
    spans, ends, count = _groups(_COUNTS[True], experts)
    source = _values(count, width, dtype)
    tokens = torch.arange(count) * 7 % 50 if gathers else None
    factors = _values(len(spans), width, seed=1) if scales else None
    inputs = (_on(device, each) for each in (source, ends, tokens, factors))
    rows, columns, padded_ends = _kernels(device).quantize_groups(*inputs, cast, plain, transposed)
    x, first = source if tokens is None else source[tokens], 0
    for index, span in enumerate(spans):
        group = x[span] if factors is None else x[span].float() * factors[index]
        last = first + round_up(max(len(group), 1), BLOCK_WIDTH)
        if plain and len(group):
            want = reference.quantize(group, cast)
            _same((rows.codes[span], rows.scale[span]), (want.codes, want.scale.expand(len(group), -1)))
        if transposed:
            want = reference.quantize(torch.nn.functional.pad(group.t(), (0, last - first - len(group))), cast)
            run = columns.block[1]
            got = columns.codes[:, first:last], columns.scale[:, first // run : last // run], padded_ends[index]
            _same(got, (want.codes, want.scale.expand(got[1].shape), torch.tensor(last, dtype=torch.int32)))
        first = last


def grouped_matmul(
    device: torch.device, a: Cast | torch.dtype, b: Cast, dtype: torch.dtype, is_turned: bool, has_many: bool,
    multiply: Callable[..., Tensor], sizes: tuple[int, int, int] = (3, COLUMNS, RAGGED_INNER),
) -> None:  # fmt: skip
    """Compares a grouped matmul with the reference. If `is_turned`, the experts' bytes lie along their outputs."""
    count, columns, inner = sizes
    spans, ends, tokens = _groups(_COUNTS[has_many][:count], count)
    tokens = max(tokens, FEW_TOKENS * count + 1) if has_many else tokens
    left = _operand(tokens, inner, a)
    experts = [reference.quantize(_values(columns, inner, seed=seed) / 32, b) for seed in (1, 2, 3)]
    experts = [experts[index % 3] for index in range(count)]
    codes = torch.stack([each.codes.view(torch.uint8) for each in experts])
    codes = codes.mT.contiguous().mT if is_turned else codes
    stack = Stack(codes.view(b.dtype), torch.stack([each.scale for each in experts]), b.block)
    want = torch.zeros(tokens, columns, dtype=torch.float32)
    for span, expert in zip(spans, experts, strict=True):
        if span.start < span.stop:
            want[span] = reference.matmul(left, expert, None, torch.float32)[span]
    _close(multiply(_on(device, left), _on(device, stack), _on(device, ends), dtype), want, device)


def grouped_outer(
    device: torch.device, a: Cast, b: Cast, dtype: torch.dtype, multiply: Callable[..., Tensor], columns: int = 272
) -> None:
    """Compares the experts' weight gradient with the reference. A row scale serves all strips of a group."""
    spans, ends, _ = _groups((2 * BLOCK_WIDTH, BLOCK_WIDTH, BLOCK_WIDTH), 3)
    operands = []
    for seed, (cast, rows) in enumerate(((a, COLUMNS), (b, columns))):
        parts = [_values(rows, span.stop - span.start, seed=seed + span.start) * (span != spans[1]) for span in spans]
        operands.append([reference.quantize(part / 8, cast) for part in parts])
    want = torch.stack([reference.matmul(x, y, None, torch.float32) for x, y in zip(*operands, strict=True)])
    left, right = (_on(device, _side_by_side(each)) for each in operands)
    _close(multiply(left, right, _on(device, ends), dtype), want, device)


def combine(
    device: torch.device, source: torch.dtype, weight: torch.dtype | None, dtype: torch.dtype, width: int = RAGGED_INNER
) -> None:
    """Compares the sum of each token's routes with the reference, and with weights its backward too."""
    x, places = _values(15, width, source), (torch.arange(15) * 4 % 15).view(5, 3)
    weights = None if weight is None else _values(5, 3, weight, seed=1)
    factors = 1.0 if weights is None else weights.float().unsqueeze(2)
    inputs = [_on(device, each) for each in (x, places, weights)]
    _close(_kernels(device).routes.combine(*inputs, dtype), (x[places].float() * factors).sum(1), device)
    if weights is not None:
        grad = _values(5, width, dtype, seed=2)
        grad_x, grad_weights = _kernels(device).routes.combine_backward(_on(device, grad), *inputs)
        _close(grad_x.cpu()[places], grad.float().unsqueeze(1) * factors, device)
        _close(grad_weights, (grad.float().unsqueeze(1) * x[places].float()).sum(2), device)


def _kernels(device: torch.device) -> Any:
    return ops.kernels_of(devices.tier(device))


def _values(rows: int, columns: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    noise, down, across = (
        torch.randn(shape, generator=generator, dtype=torch.float32)
        for shape in ((rows, columns), (rows, 1), (columns,))
    )
    return (noise * (down / 2).exp() * (across / 2).exp()).to(dtype)


def _operand(rows: int, columns: int, form: Cast | torch.dtype) -> Any:
    return reference.quantize(_values(rows, columns), form) if isinstance(form, Cast) else _values(rows, columns, form)


def _like(like: Miniature, form: Cast | torch.dtype) -> Any:
    (rows, columns), strides = like
    return _laid_out(_operand(rows, columns, form), strides)


def _laid_out(operand: Any, strides: tuple[int, ...]) -> Any:
    if isinstance(operand, Scaled):
        return operand._replace(codes=miniatures.laid_out(operand.codes, strides))
    return miniatures.laid_out(operand, strides)


def _groups(counts: tuple[int, ...], experts: int) -> tuple[list[slice], Tensor, int]:
    """Returns each expert's tokens, their ends, and the number of all tokens. Further experts are empty ones."""
    edges = [0, *itertools.accumulate((*counts[:-1], *[0] * (experts - len(counts)), counts[-1])[-experts:])]
    spans = [slice(start, end) for start, end in itertools.pairwise(edges)]
    return spans, torch.tensor(edges[1:], dtype=torch.int32), edges[-1] + _UNROUTED


def _side_by_side(parts: list[Scaled]) -> Scaled:
    block = PER_STRIP if parts[0].block[1] == WHOLE else parts[0].block
    codes = torch.cat([each.codes.view(torch.uint8) for each in parts], 1).view(parts[0].codes.dtype)
    return Scaled(
        codes, torch.cat([each.scale.expand(-1, each.codes.shape[1] // block[1]) for each in parts], 1), block
    )


def _on(device: torch.device, value: Any) -> Any:
    if isinstance(value, (Scaled, Stack)):
        return value._replace(codes=_on(device, value.codes), scale=_on(device, value.scale))
    return None if value is None else miniatures.moved(value, device)


def _same(got: Any, want: Any) -> None:
    for ours, theirs in zip(got, want, strict=True):
        if ours.dtype != theirs.dtype or not torch.equal(ours.cpu().double(), theirs.double()):
            raise MismatchError("its result differs from the reference's")


def _close(got: Tensor, want: Tensor, device: torch.device) -> None:
    """Bounds the whole, and each row and column, of which a faint one would not show in the whole."""
    limit = _ROUNDING[got.dtype] + _TENSOR_CORES * bool(devices.capability(device) or devices.instinct(device))
    errors = got.cpu().float() - want
    if not (error := float(errors.norm() / want.norm())) <= limit:
        raise MismatchError(f"its result is off by {error:.1e} of the reference's")
    for dim, line in ((-1, "row"), (-2, "column")):
        is_close = errors.norm(dim=dim) <= _LINE_FACTOR * limit * want.norm(dim=dim)
        if want.shape[dim] >= _SHORTEST_LINE and not is_close.all():
            raise MismatchError(
                f"a {line} of its result is off by more than {_LINE_FACTOR * limit:.1e} of the reference's"
            )
