"""Sending an FP8 weight between ranks: bytes and scales travel, never floats."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.kernels.formats import FLOAT_DTYPES, WHOLE, Block, Scaled
from fp8bridge.scaled import blocks
from fp8bridge.scaled.wrappers import repack, unpack

PADDED_ROWS = "_fp8bridge_padded_rows"
"""An attribute of a shard: the height of FSDP's buffer that it was cut from.

Every rank must send that many rows. The five-argument hook is told the size, but lets no scales ride along with a short
shard, so we use the one-argument hook and have the op table carry the height.
"""
_GATHERED_DTYPE = "_fp8bridge_gathered_dtype"
SHARD_NOTES = (PADDED_ROWS, _GATHERED_DTYPE)


def called_by_fsdp() -> bool:
    """Whether FSDP is padding a shard. Its call of `new_zeros` looks like anyone else's."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__", "").endswith("._fsdp_param") for frame, _ in frames)


def to_send(shard: Tensor) -> Scaled:
    matrix = unpack(shard)
    codes, scale, block = blocks.pad_rows(matrix, getattr(shard, PADDED_ROWS, matrix.codes.shape[0]))
    return Scaled(codes.view(torch.uint8).contiguous(), scale.contiguous(), block)  # gloo refuses FP8 dtypes


def received(shard: Tensor, codes: Tensor, scale: Tensor, sent: tuple[int, Block], dtype: torch.dtype) -> Tensor:
    rows, block = sent
    if block[0] == WHOLE and codes.shape[0] > rows:
        # Each shard keeps its own scale. They are equal unless new values were loaded into the shards.
        block = (rows, block[1])
    return repack(Scaled(codes.view(unpack(shard).codes.dtype), scale, block), shard, dtype)


def raw_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the codes and scales, in dtypes that every process group takes."""
    codes, scale, _ = unpack(tensor)
    return codes.view(torch.uint8), scale


def receive(target: Tensor, sources: Sequence[Tensor], exchange: Callable[[Tensor, list[Tensor]], Any]) -> Any:
    """Runs a collective that fills `target`, once for the codes and once for the scales. Returns the finished work."""
    for index, part in enumerate(raw_parts(target)):
        buffer = part.contiguous()
        work = exchange(buffer, [raw_parts(source)[index].contiguous() for source in sources])
        if work is not None:
            work.wait()
        part.copy_(buffer)
    return work


def fsdp_pre_all_gather(self: Tensor, mesh: object) -> tuple[tuple[Tensor, ...], Any]:
    if vars(self).setdefault(_GATHERED_DTYPE, self.dtype) != self.dtype:
        # Beside FP8 bytes FSDP checks no dtype, and would copy the float parameters into buffers of the old one.
        raise Error("FSDP cannot change a model's dtype after its first forward. Convert the model before that.")
    codes, scale, block = to_send(self)
    return (codes, scale), ((codes.shape[0], block), scale)


def fsdp_post_all_gather(
    self: Tensor, outputs: tuple[Tensor, ...], notes: Any, param_dtype: torch.dtype, *, out: Any = None
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    sent, own_scale = notes
    has_scales = len(outputs) == 2  # with nobody to gather from, some versions of FSDP pass on only the first tensor
    if out is None:
        scale = outputs[1] if has_scales else own_scale.clone()
        return received(self, outputs[0], scale, sent, param_dtype if param_dtype in FLOAT_DTYPES else self.dtype), ()
    if not has_scales:
        unpack(getattr(out, "_local_tensor", out)).scale.data.copy_(own_scale)
    return None  # `out` is a view of the buffers that FSDP has just refilled
