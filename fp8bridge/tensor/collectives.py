"""Sending an FP8 weight between ranks: bytes and scales travel, never floats."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8bridge._torch.dispatch import COLLECTIVES, collective_ops
from fp8bridge.errors import UnsupportedOpError
from fp8bridge.kernels.scaling import WHOLE, Block, Scaled
from fp8bridge.tensor import blocks, views, writes
from fp8bridge.tensor.ops import implements
from fp8bridge.tensor.wrappers import is_fp8, repack, unpack


def to_send(matrix: Scaled, rows: int) -> Scaled:
    codes, scale, block = blocks.pad_rows(matrix, rows)
    return Scaled(codes.view(torch.uint8).contiguous(), scale.contiguous(), block)  # gloo refuses FP8 dtypes


def gathered_block(block: Block, rows: int) -> Block:
    """Each shard keeps its own scale. They are equal unless new values were loaded into the shards."""
    return (rows, block[1]) if block[0] == WHOLE else block


def received(shard: Tensor, codes: Tensor, scale: Tensor, sent: tuple[int, Block], dtype: torch.dtype) -> Tensor:
    rows, block = sent
    matrix = Scaled(
        codes.view(unpack(shard).codes.dtype), scale, gathered_block(block, rows) if len(codes) > rows else block
    )
    return repack(matrix, shard, dtype, (codes.numel() // math.prod(shard.shape[1:]), *shard.shape[1:]))


def raw_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the codes and scales, in dtypes that every process group takes."""
    if not is_fp8(tensor):
        raise UnsupportedOpError("A collective on a view that is no matrix")
    codes, scale, _ = unpack(tensor)
    return codes.view(torch.uint8), scale


def _receive(target: Tensor, sources: Sequence[Tensor], exchange: Callable[[Tensor, list[Tensor]], Any]) -> Any:
    """Runs a collective that fills `target`, once for the codes and once for the scales. Returns the finished work."""
    buffers = [part.clone(memory_format=torch.contiguous_format) for part in raw_parts(target)]
    for index, buffer in enumerate(buffers):
        work = exchange(buffer, [raw_parts(source)[index].contiguous() for source in sources])
        if work is not None:
            work.wait()
    codes, _, block = unpack(target)
    # As a write, because the target may share its scales with the rest of a larger matrix.
    writes.write(target, repack(Scaled(buffers[0].view(codes.dtype), buffers[1], block), target, shape=target.shape))
    return work


@implements("all_gather_into_tensor", COLLECTIVES)
def _all_gather(func: Any, shard: Tensor, *group: Any) -> Any:
    def gather(part: Tensor) -> Any:
        return collective_ops.wait_tensor(func(part, *group))

    if not is_fp8(shard) or views.matrix_dim(shard, 0) is None:
        return NotImplemented
    matrix = unpack(shard)
    if type(matrix.codes) is Tensor and not matrix.codes.is_meta:
        # Uneven shards on two mesh dimensions are cut differently on each rank, and unequal sizes would hang.
        everyones = gather(torch.tensor([matrix.block], device=shard.device)).tolist()
        matrix = blocks.refine(matrix, blocks.common_block(everyones))
    sent = to_send(matrix, len(matrix.codes))
    return received(shard, gather(sent.codes), gather(sent.scale), (len(matrix.codes), sent.block), shard.dtype)


@implements("broadcast_", "c10d")
def _broadcast(func: Any, tensors: Sequence[Tensor], *args: Any) -> tuple[Sequence[Tensor], Any]:
    return tensors, _receive(tensors[0], [], lambda into, _: func([into], *args)[1])


@implements("scatter_", "c10d")
def _scatter(func: Any, tensors: Sequence[Tensor], sources: Any, *args: Any) -> tuple[Sequence[Tensor], Any]:
    def exchange(into: Tensor, parts: list[Tensor]) -> Any:
        return func([into], [parts] if parts else [], *args)[1]

    return tensors, _receive(tensors[0], sources[0] if sources else [], exchange)


@implements("wait_tensor _wrap_tensor_autograd", COLLECTIVES)
def _already_gathered(func: Any, tensor: Tensor) -> Tensor:
    return views.alias(tensor)
