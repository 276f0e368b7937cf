"""The largest magnitudes of a matrix, as the int32 bits of an fp32: an integer maximum keeps NaN, on any rank.

For a cast, each program leaves its own part of the answer, and the cast takes the largest part. Unlike atomics, that
needs no launch to zero a buffer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8bridge.kernels import plans
from fp8bridge.kernels.devices import Gpu
from fp8bridge.kernels.gpu import tiles
from fp8bridge.kernels.gpu.codes import load_floats, magnitude_bits
from fp8bridge.kernels.gpu.launch import FLOATS, Launch
from fp8bridge.kernels.scaling import BLOCK_WIDTH, PER_TENSOR, Block, Shard, block_count

TENSOR_PARTS, AXIS_PARTS = tl.constexpr(512), tl.constexpr(16)
_FIELDS = tl.constexpr(8)  # in a row of the table of shards
_PROGRAMS_FOR_SHARDS = 2048


@triton.jit
def _tensor_amax(
    x, row_scales, parts, rows, columns, step, down, across,
    DTYPE: tl.constexpr, PACKED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    x += tl.program_id(1).to(tl.int64) * step
    tiles_across = tl.cdiv(columns, WIDTH)
    most = tl.zeros((HEIGHT, WIDTH), tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, HEIGHT) * tiles_across, tl.num_programs(0)):
        r = tile // tiles_across * HEIGHT + tl.arange(0, HEIGHT)
        c = tile % tiles_across * WIDTH + tl.arange(0, WIDTH)
        values = load_floats(x, row_scales, r, c, rows, columns, down, across, DTYPE, PACKED)
        most = tl.maximum(most, magnitude_bits(values))
    tl.store(parts + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.max(most))


@triton.jit
def _axes_amax(
    x, row_scales, by_row, by_column, rows, columns, step, down, across,
    DTYPE: tl.constexpr, PACKED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Program (i, j) takes every so many tiles, and leaves part j of its rows and part i of its columns."""
    matrix = tl.program_id(2).to(tl.int64)
    x += matrix * step
    if by_column is not None:
        by_column += matrix * tl.num_programs(0) * columns
    first_row, row_step = tl.program_id(0) * HEIGHT, tl.num_programs(0) * HEIGHT
    if by_row is not None:
        by_row += (matrix * tl.num_programs(1) + tl.program_id(1)) * rows
        for top in range(first_row, rows, row_step):
            tl.store(by_row + top + tl.arange(0, HEIGHT), 0, mask=top + tl.arange(0, HEIGHT) < rows)
        tl.debug_barrier()  # other threads of this program add to those zeros
    for left in range(tl.program_id(1) * WIDTH, columns, tl.num_programs(1) * WIDTH):
        c, most = left + tl.arange(0, WIDTH), tl.zeros((HEIGHT, WIDTH), tl.int32)
        for top in range(first_row, rows, row_step):
            r = top + tl.arange(0, HEIGHT)
            bits = magnitude_bits(load_floats(x, row_scales, r, c, rows, columns, down, across, DTYPE, PACKED))
            most = tl.maximum(most, bits)
            if by_row is not None:
                tl.atomic_max(by_row + r, tl.max(bits, 1), mask=r < rows, sem="relaxed")
        if by_column is not None:
            tl.store(by_column + tl.program_id(0) * columns + c, tl.max(most, 0), mask=c < columns)


@triton.jit
def _shards_amax(
    table, like, out, DTYPE: tl.constexpr, BLOCK_HEIGHT: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
    MULTIPLE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Tiles are laid over the whole matrix, so that none crosses a block. MULTIPLE divides addresses and widths."""
    table += tl.program_id(1) * _FIELDS
    x = tl.multiple_of(tl.load(table).to(like.dtype), MULTIPLE)
    rows, columns, down = tl.load(table + 1), tl.load(table + 2) * MULTIPLE, tl.load(table + 3) * MULTIPLE
    top, left = tl.load(table + 4), tl.load(table + 5) * MULTIPLE
    out += tl.load(table + 6)
    out_down = tl.load(table + 7)
    tiles_across = tl.cdiv(left % WIDTH + columns, WIDTH)
    most = tl.zeros((HEIGHT, WIDTH), tl.int32)
    for tile in range(tl.program_id(0), (tl.cdiv(rows, HEIGHT) * tiles_across).to(tl.int32), tl.num_programs(0)):
        first = (left // WIDTH + tile % tiles_across) * WIDTH
        r, c = tile // tiles_across * HEIGHT + tl.arange(0, HEIGHT), first - left + tl.arange(0, WIDTH)
        inside = (r[:, None] < rows) & (c[None, :] >= 0) & (c[None, :] < columns)
        values = tl.load(x + r[:, None] * down + c[None, :], mask=inside, other=0)
        bits = magnitude_bits(values.to(DTYPE).to(tl.float32))
        if BLOCK_HEIGHT:
            index = (top + r) // BLOCK_HEIGHT * out_down
            if BLOCK_WIDTH:
                index += first // BLOCK_WIDTH
            tl.atomic_max(out + index, tl.max(bits, 1), mask=r < rows, sem="relaxed")
        else:
            most = tl.maximum(most, bits)
    if not BLOCK_HEIGHT:
        tl.atomic_max(out, tl.max(most), sem="relaxed")


def plan(
    x: Tensor, dtype: torch.dtype, block: Block, plain: bool, transposed: bool, gpu: Gpu, shared: tuple[int, int] | None
) -> tuple[Callable[..., tuple[Tensor | None, Tensor | None]] | None, tuple[int, int]]:
    """What measures the parts for a cast of `x` and of `x.T`, and how many parts each has. `x` may be a stack."""
    if block[1]:
        return None, (0, 0)
    matrices, rows, columns = x.shape if x.dim() == 3 else (1, *x.shape)
    strides = x.stride() if x.dim() == 3 else (0, *x.stride())
    tile = tiles.tile("amax/tensor" if block == PER_TENSOR else "amax/axes", gpu.name)
    # All ranks must have the same number of parts, whatever the size of their own shard.
    sizes = [shared[1] if shared and shared[0] == dim else size for dim, size in enumerate((rows, columns))]
    down, across = max(block_count(sizes[0], tile.height), 1), max(block_count(sizes[1], tile.width), 1)
    constants = {"DTYPE": FLOATS[dtype], "PACKED": gpu.has_ptx, "HEIGHT": tile.height, "WIDTH": tile.width}
    if block == PER_TENSOR:
        count = min(down * across, TENSOR_PARTS.value)
        whole = Launch(_tensor_amax, (count, matrices), rows, columns, *strides, **constants, num_warps=tile.warps)

        def of_tensor(x: Tensor, row_scales: Tensor | None, maximum: Any) -> tuple[Tensor, None]:
            parts = x.new_empty(matrices * count, dtype=torch.int32)
            whole(x, row_scales, parts)
            if shared:
                maximum(parts)
            return parts, None

        return of_tensor, (count, 0)

    down, across = min(down, AXIS_PARTS.value), min(across, AXIS_PARTS.value)
    axes = Launch(_axes_amax, (down, across, matrices), rows, columns, *strides, **constants, num_warps=tile.warps)

    def of_axes(x: Tensor, row_scales: Tensor | None, maximum: Any) -> tuple[Tensor | None, Tensor | None]:
        by_row = x.new_empty(matrices * across * rows, dtype=torch.int32) if plain else None
        by_column = x.new_empty(matrices * down * columns, dtype=torch.int32) if transposed else None
        axes(x, row_scales, by_row, by_column)
        if shared and (parts := by_row if shared[0] == 1 else by_column) is not None:
            maximum(parts)
        return by_row, by_column

    return of_axes, (across, down)


def takes_shards(block: Block) -> bool:
    return block == PER_TENSOR or (block[0] > 0 and block[1] % BLOCK_WIDTH == 0)


def of_shards(shards: Sequence[Shard], block: Block, dtype: torch.dtype, out: Tensor) -> None:
    """In one launch. It finds the shards through a table of their addresses, which is sent only when one has moved."""
    rows = tuple(
        (each.data.data_ptr(), *each.data.shape, each.data.stride(0), *each.start, each.offset, each.grid[1])
        for each in shards
    )
    key = (rows, block, dtype, shards[0].data.dtype, out.device)
    measure, table = plans.KNOWN.get(key) or plans.remember(key, _plan_shards(*key))
    measure(table, out.new_empty(0, dtype=key[3]), out)


def _plan_shards(
    rows: tuple[tuple[int, ...], ...], block: Block, dtype: torch.dtype, source: torch.dtype, device: torch.device
) -> tuple[Launch, Tensor]:
    table, widths = torch.tensor(rows, device="cpu"), [2, 3, 5]
    multiple = 1 if any(row[field] % 16 for row in rows for field in (0, *widths)) else 16
    table[:, widths] //= multiple
    tile = tiles.DEFAULTS["elementwise"]
    largest = max(block_count(row[1], tile.height) * block_count(row[2], tile.width) for row in rows)
    measure = Launch(
        _shards_amax,
        (max(min(largest, max(_PROGRAMS_FOR_SHARDS // len(rows), 64)), 1), len(rows)),
        DTYPE=FLOATS[dtype],
        BLOCK_HEIGHT=block[0],
        BLOCK_WIDTH=block[1],
        MULTIPLE=multiple,
        HEIGHT=tile.height,
        WIDTH=tile.width,
        num_warps=tile.warps,
    )
    return measure, table.to(device, non_blocking=True)
