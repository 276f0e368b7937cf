"""FSDP2 gathers training weights as FP8 bytes.

The shards stay plain float tensors, so optimizers, clipping and checkpoints meet nothing new. FSDP's record of each
weight is given a `_Sender` to ask for the all-gather's input instead.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import kernels
from fp8bridge._torch import autograd, fsdp
from fp8bridge._torch.modules import forward_pre_hooks
from fp8bridge.kernels import casts, group_casts
from fp8bridge.kernels.scaling import PER_TENSOR, Block, Cast, Scaled, Shard, Stack, block_count, pad_codes, round_up
from fp8bridge.parallel import dtensors
from fp8bridge.parallel.dtensors import Peers
from fp8bridge.tensor.splits import Split
from fp8bridge.tensor.training_weight import GatheredWeight

_BATCH = "_fp8bridge_batch"


def connect(model: nn.Module) -> None:
    """For a model that is at rest, with no backward to come."""
    for record in dict.fromkeys(fsdp.records(model).values()):
        _connect(record)


def sends_fp8(record: Any) -> bool:
    return fsdp.STAND_IN in vars(record)


def begin_forward(root: Any) -> None:
    """Takes the state of an FSDP root, whose weights are then measured together at the first gather."""
    if _BATCH not in vars(root):
        groups = fsdp.groups_under(root)
        for group in groups:
            for record in () if fsdp.is_gathering(group) else group.fsdp_params:
                if not record.all_gather_outputs:  # else a graph may hold on to the floats that it has gathered
                    _connect(record)
        senders = [vars(record)[fsdp.STAND_IN] for group in groups for record in group.fsdp_params if sends_fp8(record)]
        vars(root)[_BATCH] = _Batch(
            root, [each for each in senders if isinstance(each, _Sender) and each.shares_blocks]
        )
    vars(root)[_BATCH].is_due = True


def _connect(record: Any) -> None:
    if not sends_fp8(record) and record.sharded_state.name == "SHARDED" and (cast := _forward_cast(record)):
        fsdp.gather_from(record, (_StackSender if fsdp.shard(record).dim() == 3 else _Sender)(record, cast))


def _forward_cast(record: Any) -> Cast | None:
    """The cast to gather with. None where someone needs the floats, or FSDP can gather nothing else."""
    wanted = {_cast_of(module, name, record) for module, name in fsdp.holders(record)}
    by_rows = record.fsdp_placement.dim == 0 and fsdp.shard_count(record) > 1
    is_plain = type(fsdp.shard(record)) in (Tensor, nn.Parameter)
    return wanted.pop() if len(wanted) == 1 and is_plain and by_rows and fsdp.reshards_in_one_step(record) else None


def _cast_of(module: nn.Module, name: str, record: Any) -> Cast | None:
    """A script's own pre-hook may edit the weight, dithering reads floats, and PEFT adds to a frozen stack."""
    origins = (getattr(hook, "__module__", None) or "" for hook in forward_pre_hooks(module).values())
    is_hooked = not all(origin.startswith(("torch.", "transformers.", "fp8bridge.")) for origin in origins)
    if is_hooked or getattr(module, "fp8_dither", None):
        return None
    if name == "weight" and fsdp.shard(record).dim() == 2:
        return getattr(module, "gathered_cast", None)
    return getattr(module, "gathered_stacks", {}).get(name) if record.sharded_param.requires_grad else None


class _Batch:
    """The weights under a root whose blocks span ranks. They are measured at every forward, so no write is missed."""

    def __init__(self, root: Any, senders: list["_Sender"]) -> None:
        self.root, self.senders, self.is_due = root, senders, False
        for sender in senders:
            sender.batch = self


def _measure(senders: list["_Sender"]) -> None:
    """All amaxes lie in one buffer, which takes one launch, and one all-reduce for each mesh dimension."""
    for by_fsdp, batch in _grouped(senders, lambda each: each.by_fsdp.peers).items():
        offsets, size, spans = {}, 0, {}
        for by_tp, part in _grouped(batch, lambda each: each.by_tp and each.by_tp.peers).items():
            start = size
            for sender in part:
                offsets[sender], size = size, size + round_up(math.prod(sender.grid), 4)  # 16 bytes, for the kernels
            spans[by_tp] = slice(start, size)
        bits = torch.zeros(size, dtype=torch.int32, device=batch[0].record.device)
        for (block, dtype, _), part in _grouped(batch, _Sender.kind).items():
            casts.measure(
                [Shard(each.shard(), each.start, each.grid, offsets[each]) for each in part], block, dtype, bits
            )
        by_fsdp.maximum_of_bits(bits)
        for by_tp, span in spans.items():
            if by_tp:
                by_tp.maximum_of_bits(bits[span])
        amaxes = bits.view(torch.float32)
        for sender, offset in offsets.items():
            sender.amax = sender.own_part(amaxes[offset : offset + math.prod(sender.grid)])


def _grouped(senders: list["_Sender"], key: Callable[["_Sender"], Any]) -> dict[Any, list["_Sender"]]:
    groups = collections.defaultdict(list)
    for sender in senders:
        groups[key(sender)].append(sender)
    return groups


class _Sender:
    """Stands in for a shard, with the hooks that FSDP looks for on a tensor subclass. It sends codes and scales."""

    def __init__(self, record: Any, cast: Cast) -> None:
        self.record, self.cast = record, cast
        self.batch: _Batch | None = None
        self.shape = fsdp.gathered_shape(record)
        info, spec, step = record.mesh_info, fsdp.tp_spec(record), record.padded_sharded_param_size[0]
        self.by_fsdp = Split(0, step * info.shard_mesh_rank, step, self.shape[0], Peers(info.mesh, info.shard_mesh_dim))
        by_tp = None if spec is None else dtensors.split_of(spec)
        self.by_tp = by_tp if by_tp and by_tp.shares(cast.block) else None
        self.block = self.by_tp.refined(cast.block) if self.by_tp else cast.block  # of the gathered weight
        self.sent = cast._replace(block=self.by_fsdp.refined(self.block))
        self.shares_blocks = bool(self.by_tp) or self.by_fsdp.shares(cast.block)
        start, whole = [self.by_fsdp.start, 0], list(self.shape)
        if self.by_tp:
            start[self.by_tp.dim], whole[self.by_tp.dim] = start[self.by_tp.dim] + self.by_tp.start, self.by_tp.size
        self.start = (start[0], start[1])
        self.grid = (block_count(whole[0], cast.block[0]), block_count(whole[1], cast.block[1]))
        self.amax: Tensor | None = None  # that each block of the shard has in the whole weight
        self.index: Tensor | None = None

    def to(self, *args: object, **kwargs: object) -> "_Sender":
        return self  # an offloaded shard moves when it is cast

    def shard(self) -> Tensor:
        return fsdp.shard(self.record).detach()

    def kind(self) -> tuple[Block, torch.dtype, torch.dtype]:
        dtype = fsdp.shard(self.record).dtype
        return self.cast.block, self.record.param_dtype or dtype, dtype

    def own_part(self, amaxes: Tensor) -> Tensor:
        if self.cast.block == PER_TENSOR:
            return amaxes.view(1, 1)
        if self.index is None:
            index = torch.arange(len(amaxes), device=amaxes.device).view(self.grid)
            index = self.by_tp.from_whole(index, self.cast.block, self.shape) if self.by_tp else index
            self.index = self.by_fsdp.from_whole(index, self.block, self.shard().shape)
        return amaxes.take(self.index)

    def fsdp_pre_all_gather(self, mesh: object) -> tuple[tuple[Tensor, ...], None]:
        shard = self.shard().to(self.record.device, non_blocking=True)
        floats = kernels.Deferred(shard, self.record.param_dtype or shard.dtype)
        if self.shares_blocks:
            codes, scale, _ = kernels.encode(floats, self._fresh_amax(), self.sent)
        else:
            codes, scale, _ = kernels.quantize(floats, self.sent)
        step = self.by_fsdp.step
        if missing := block_count(step, self.sent.block[0]) - len(scale):
            scale = nn.functional.pad(scale, (0, 0, 0, missing))
        # As bytes, because gloo refuses FP8 dtypes.
        return (pad_codes(codes, step, self.shape[1]).view(torch.uint8), scale), None

    def _fresh_amax(self) -> Tensor:
        in_forward, in_backward = self.batch and fsdp.is_in_forward(self.batch.root), autograd.in_backward()
        if self.batch and in_forward and self.batch.is_due:
            self.batch.is_due = False
            _measure(self.batch.senders)
        elif self.amax is None or not (in_forward or in_backward):  # gathered by hand, or not through the root
            _measure([self])
        assert self.amax is not None
        return self.amax

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, Tensor], notes: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        if out is not None:
            return None  # it is a view of the buffers that FSDP has just refilled
        (codes, scale), (rows, _), height = outputs, self.shape, self.block[0]
        # A block that the shards cut has arrived once for each piece.
        scale = scale[:: height // self.sent.block[0] if height else 1][: block_count(rows, height)]
        return GatheredWeight(Scaled(codes[:rows].view(self.cast.dtype), scale, self.block), dtype), ()


class _StackSender:
    """The same for stacked experts. A rank holds whole ones, so it measures them alone."""

    def __init__(self, record: Any, cast: Cast) -> None:
        self.record, self.cast = record, cast

    def to(self, *args: object, **kwargs: object) -> "_StackSender":
        return self

    def fsdp_pre_all_gather(self, mesh: object) -> tuple[tuple[Tensor, ...], None]:
        shard = fsdp.shard(self.record).detach()
        shard = shard.to(self.record.device, non_blocking=True).to(self.record.param_dtype or shard.dtype)
        shard = shard.reshape(-1, *fsdp.gathered_shape(self.record)[1:])
        missing = self.record.padded_sharded_param_size[0] - len(shard)
        codes, scale, _ = group_casts.stack(
            nn.functional.pad(shard, (0, 0, 0, 0, 0, missing)) if missing else shard, self.cast
        )
        return (codes.view(torch.uint8).contiguous(), scale.contiguous()), None

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, Tensor], notes: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        if out is not None:
            return None  # it is a view of the buffers that FSDP has just refilled
        codes, scale = (each[: fsdp.gathered_shape(self.record)[0]] for each in outputs)
        return GatheredWeight(Stack(codes.view(self.cast.dtype), scale, self.cast.block), dtype), ()
