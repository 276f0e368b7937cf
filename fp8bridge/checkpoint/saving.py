"""`save`: each rank writes its own shards to a new file, and then the coordinator replaces the manifest."""

import os
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8bridge.checkpoint import background, committing, files, fingerprints, manifest, weights
from fp8bridge.checkpoint.background import PrivateChannel
from fp8bridge.checkpoint.contents import Contents
from fp8bridge.errors import Error, warn
from fp8bridge.io import folders
from fp8bridge.parallel import meshes
from fp8bridge.parallel.agreement import Channel, MeshChannel
from fp8bridge.planning import static_scales
from fp8bridge.planning.state import State

_Path = str | os.PathLike[str]
_private: dict[str, PrivateChannel] = {}  # the last one, by its token, because many ranks are slow to connect


@overload
def save(
    model: nn.Module,
    path: _Path,
    *,
    optimizer: Any = None,
    extra: object = None,
    wait: Literal[True] = True,
    stored_weights: bool = True,
) -> None: ...
@overload
def save(
    model: nn.Module,
    path: _Path,
    *,
    optimizer: Any = None,
    extra: object = None,
    wait: Literal[False],
    stored_weights: bool = True,
) -> Future[None]: ...
@overload
def save(
    model: nn.Module,
    path: _Path,
    *,
    optimizer: Any = None,
    extra: object = None,
    wait: bool,
    stored_weights: bool = True,
) -> Future[None] | None: ...
def save(
    model: nn.Module,
    path: _Path,
    *,
    optimizer: Any = None,
    extra: object = None,
    wait: bool = True,
    stored_weights: bool = True,
) -> Future[None] | None:
    """Writes a checkpoint that `load` reads on any mesh.

    Every rank of the model's mesh must call it, in every pipeline stage.
    Until it has succeeded, an earlier checkpoint in the folder stays whole.

    Args:
        optimizer: an optimizer, or a list or a dict of them.
        extra: numbers, strings, tensors, and lists and dicts of them: a step, a scheduler's state, an EMA's shards.
        wait: False returns a Future as soon as the state has been copied to host memory.
        stored_weights: False leaves out the frozen FP8 weights. `load` then needs a model that has the same.
    """
    state = State(model)
    if static_scales.check_on_all_ranks(state.model, state.mesh):
        state.refresh()
    channel = MeshChannel(state.mesh, state.stage)
    job = _Save(state, channel)
    with job.giving_up_on_error(), torch.no_grad():
        channel.agree(lambda: job.collect(path, optimizer, extra, stored_weights))
        job.contents.settle()
        plan = channel.agree(job.offer, job.begin)
        if wait:
            job.finish(channel, plan, *job.own_file(plan))
            return None
        copies: dict[str, Tensor] = {}
        notes: dict[str, Any] = {}

        def copy_to_host() -> None:
            tensors, found = job.own_file(plan)
            notes.update(found)
            for key, each in tensors.items():
                copies[key] = each.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)

        channel.agree(copy_to_host)
        del job.contents
        private = _private.get(plan.channel) or PrivateChannel(channel.rank, plan.ranks, plan.channel)
        _private.clear()

    def finish() -> None:
        try:
            with job.giving_up_on_error():
                job.finish(private, plan, copies, notes)
            _private[plan.channel] = private
        finally:
            copies.clear()

    return background.start(finish)


class _Offer(NamedTuple):
    """From each rank to the coordinator."""

    stage: int | None
    folder: Path
    digests: dict[str, str]
    fingerprints: fingerprints.Fingerprints
    channel: str | None  # the token of the private one that it still has
    content: dict[str, Any] | None  # from a stage's leader alone, as is the next
    extra_digests: dict[str, str] | None


class _Plan(NamedTuple):
    """From the coordinator to all ranks."""

    token: str
    ranks: list[int]
    channel: str
    extra_digests: dict[int | None, dict[str, str]]  # of each stage's leader


class _Save:
    def __init__(self, state: State, channel: MeshChannel) -> None:
        self.state, self.rank, self.stage_ranks = state, channel.rank, channel.stage_ranks
        self.stage = None if state.stage is None else int(state.stage)
        self.commit = committing.Commit(uuid.uuid4().hex[:12])

    def collect(self, path: _Path, optimizer: Any, extra: object, stored_weights: bool) -> None:
        background.raise_unseen_error()
        self.state.read_offloaded()
        left_out = {} if stored_weights else self.state.leave_out_stored()
        self.fingerprints = fingerprints.of_shards(left_out, len(self.stage_ranks))
        self.folder = manifest.stage_folder(folders.local_path(path), self.stage)
        self.contents = Contents(self.state, optimizer, extra, self.rank, self.stage_ranks)
        self.contents.description["left_out"] = list(left_out)
        self.contents.description["scalings"] |= weights.scalings(left_out)
        if self.stage is not None and not isinstance(self.state.stage, meshes.Stage):
            warn("This pipeline stage was unpickled, and is saved apart from the others. Pass prepare its mesh again.")

    def offer(self) -> _Offer:
        offer = _Offer(
            self.stage, self.folder, self.contents.digests, self.fingerprints, next(iter(_private), None), None, None
        )
        if self.rank != self.stage_ranks[0]:
            return offer
        is_alone = self.state.mesh is None and dist.is_initialized()
        content = self.contents.manifest() | {"ranks": [dist.get_rank()] if is_alone else self.stage_ranks}
        return offer._replace(content=content, extra_digests=self.contents.extra_digests)

    def begin(self, offers: dict[int, _Offer]) -> _Plan:
        leaders = {offer.stage: offer for offer in offers.values() if offer.content is not None}
        for rank, offer in offers.items():
            if offer.folder != leaders[offer.stage].folder:
                raise Error("The ranks were given different paths. Give all of them the same folder.")
            for part, digest in offer.digests.items():
                if digest != leaders[offer.stage].digests[part]:
                    raise Error(
                        f"Rank {rank} differs from the first in its {part}, and a checkpoint holds one for all ranks. "
                        "Put what each rank has of its own in extra=, as plain tensors."
                    )
        for stage, leader in sorted(leaders.items()):
            ranks = [rank for rank, offer in offers.items() if offer.stage == stage]
            root = leader.folder if stage is None else leader.folder.parent
            base = fingerprints.total(offers[rank].fingerprints for rank in ranks)
            self.commit.claim(
                committing.StageFolder(root, leader.folder, (leader.content or {}) | {"base": base}, ranks)
            )
        ranks, token = [self.rank, *(rank for rank in offers if rank != self.rank)], self.commit.token
        held = {offer.channel for offer in offers.values()}
        channel = next((name for name, each in _private.items() if held == {name} and each.ranks == ranks), token)
        return _Plan(token, ranks, channel, {stage: each.extra_digests or {} for stage, each in leaders.items()})

    def own_file(self, plan: _Plan) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self.contents.own_file(plan.extra_digests[self.stage])

    def finish(self, channel: Channel, plan: _Plan, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        def write() -> dict[str, Any] | None:
            if not tensors and "extra" not in notes:
                return None
            about = files.write(self.folder / manifest.file_name(self.rank, plan.token), tensors, notes)
            return about | ({"has_extra": True} if "extra" in notes else {})

        channel.agree(write, self.commit.commit)

    @contextmanager
    def giving_up_on_error(self) -> Iterator[None]:
        """After an `Error` all ranks have stopped writing. After any other, that is not known."""
        try:
            yield
        except BaseException as error:
            self.commit.close(tidy=isinstance(error, Error))
            raise
