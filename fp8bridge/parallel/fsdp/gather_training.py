"""FSDP2 gathers training weights as FP8 bytes.

The shards stay plain float tensors, so optimizers, clipping and checkpoints meet nothing new. FSDP's record of each
weight is given a `_Sender` to ask for the all-gather's input instead.
"""

import collections
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import kernels
from fp8bridge._torch import autograd, fsdp
from fp8bridge._torch.modules import forward_pre_hooks
from fp8bridge.kernels import group_casts, reference
from fp8bridge.kernels.formats import Cast, Scaled, Stack, pad_codes
from fp8bridge.parallel import dtensors
from fp8bridge.parallel.collectives import Peers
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
        vars(root)[_BATCH] = _Batch(root, [each for each in senders if isinstance(each, _Sender)])
    vars(root)[_BATCH].is_due = True


def _connect(record: Any) -> None:
    if not sends_fp8(record) and record.sharded_state.name == "SHARDED" and (cast := _forward_cast(record)):
        fsdp.gather_from(record, (_StackSender if fsdp.shard(record).dim() == 3 else _Sender)(record, cast))


def _forward_cast(record: Any) -> Cast | None:
    """The cast to gather with. None where someone needs the floats, or FSDP can gather nothing else."""
    casts = {_cast_of(module, name, record) for module, name in fsdp.holders(record)}
    by_rows = record.fsdp_placement.dim == 0 and fsdp.shard_count(record) > 1
    is_plain = type(fsdp.shard(record)) in (Tensor, nn.Parameter)
    return casts.pop() if len(casts) == 1 and is_plain and by_rows and fsdp.reshards_in_one_step(record) else None


def _cast_of(module: nn.Module, name: str, record: Any) -> Cast | None:
    """A script's own pre-hook may edit the weight, and PEFT adds its adapter to a frozen stack."""
    origins = (getattr(hook, "__module__", None) or "" for hook in forward_pre_hooks(module).values())
    is_hooked = not all(origin.startswith(("torch.", "transformers.", "fp8bridge.")) for origin in origins)
    if is_hooked:
        return None
    if name == "weight" and fsdp.shard(record).dim() == 2:
        return getattr(module, "gathered_cast", None)
    return getattr(module, "gathered_stacks", {}).get(name) if record.sharded_param.requires_grad else None


class _Batch:
    """The weights under one root. They are measured at every forward, so no write can be missed."""

    def __init__(self, root: Any, senders: list["_Sender"]) -> None:
        self.root, self.senders, self.is_due = root, senders, False
        for sender in senders:
            sender.batch = self


def _measure(senders: list["_Sender"]) -> None:
    """One all-reduce for each mesh dimension that splits the weights."""
    grids = {sender: sender.own_amax() for sender in senders}
    for splits in ({sender: sender.by_fsdp for sender in senders}, {s: s.by_tp for s in senders if s.by_tp}):
        batches = collections.defaultdict(list)
        for sender, split in splits.items():
            batches[split.peers].append(sender)
        for peers, batch in batches.items():
            sent = [splits[s].to_whole(grids[s], s.block if splits[s] is s.by_fsdp else s.cast.block) for s in batch]
            grids.update(zip(batch, peers.maxima(sent), strict=True))  # type: ignore[attr-defined]
    for sender, grid in grids.items():
        sender.amax = sender.by_tp.from_whole(grid, sender.cast.block, sender.shape) if sender.by_tp else grid


class _Sender:
    """Stands in for a shard, with the hooks that FSDP looks for on a tensor subclass."""

    def __init__(self, record: Any, cast: Cast) -> None:
        self.record, self.cast = record, cast
        self.batch: _Batch | None = None
        self.shape = fsdp.gathered_shape(record)
        info, spec, step = record.mesh_info, fsdp.tp_spec(record), record.padded_sharded_param_size[0]
        self.by_fsdp = Split(0, step * info.shard_mesh_rank, step, self.shape[0], Peers(info.mesh, info.shard_mesh_dim))
        by_tp = None if spec is None else dtensors.split_of(spec)
        self.by_tp = by_tp if by_tp and by_tp.shares(cast.block) else None
        self.block = self.by_tp.refined(cast.block) if self.by_tp else cast.block
        self.amax: Tensor | None = None  # of each block of the gathered weight

    def to(self, *args: object, **kwargs: object) -> "_Sender":
        return self  # an offloaded shard moves when it is cast

    def own_amax(self) -> Tensor:
        shard = fsdp.shard(self.record).detach()
        amax = reference.block_amax(shard, self.by_fsdp.refined(self.block))
        return amax.to(self.record.param_dtype or shard.dtype).to(self.record.device, torch.float32)

    def fsdp_pre_all_gather(self, mesh: object) -> tuple[tuple[Tensor], Tensor]:
        in_forward, in_backward = self.batch and fsdp.is_in_forward(self.batch.root), autograd.in_backward()
        if self.batch and in_forward and self.batch.is_due:
            self.batch.is_due = False
            _measure(self.batch.senders)
        elif self.amax is None or not (in_forward or in_backward):  # gathered by hand, or not through the root
            _measure([self])
        assert self.amax is not None
        shard = fsdp.shard(self.record).detach()
        shard = shard.to(self.record.device, non_blocking=True).to(self.record.param_dtype or shard.dtype)
        amax = self.by_fsdp.from_whole(self.amax, self.block, shard.shape)
        codes = kernels.encode(shard, amax, self.cast._replace(block=self.by_fsdp.refined(self.block))).codes
        # Every rank knows all scales, so only codes travel: as bytes, because gloo refuses FP8 dtypes.
        return (pad_codes(codes, self.by_fsdp.step, self.shape[1]).view(torch.uint8),), self.amax

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], amax: Tensor, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        scale = reference.scaling(amax, self.cast, dtype)[0]
        if out is not None:
            dtensors.local_part(out).scale.data.copy_(scale)  # type: ignore[attr-defined]
            return None
        return GatheredWeight(Scaled(outputs[0][: self.shape[0]].view(self.cast.dtype), scale, self.block), dtype), ()


class _StackSender:
    """The same for stacked experts. A rank holds whole ones, so it measures them alone, and sends their scales too."""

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
