"""`load`: every rank checks all the bytes that it needs, and only then does anything change."""

import collections
import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8bridge import adapters, records
from fp8bridge._torch.modules import load_state_dict
from fp8bridge.checkpoint import background, fingerprints, manifest, matching, materializing, optimizers, stages, trees
from fp8bridge.checkpoint.companions import Companions
from fp8bridge.checkpoint.pieces import Checkpoint
from fp8bridge.checkpoint.weights import Weights
from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats.read import importing
from fp8bridge.formats.source import origin
from fp8bridge.formats.source.origin import Origin
from fp8bridge.io import folders, hub
from fp8bridge.kernels.scaling import Block
from fp8bridge.layers import offloading, storing
from fp8bridge.parallel.agreement import MeshChannel
from fp8bridge.planning import conversion, dithering, static_scales
from fp8bridge.planning.state import State, plain
from fp8bridge.tensor import blocks


def load(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    optimizer: Any = None,
    revision: str | None = None,
    token: hub.Token = None,
) -> Any:
    """Reads a checkpoint of `save`, or a published model, and returns the saved `extra`.

    The model may be on any mesh, and on the meta device. Every rank must call this, in every pipeline stage.
    A checkpoint from training also loads into a float model, or into one that is prepared for inference, and that of
    a pipeline into the whole model.

    Args:
        path: a checkpoint, or float or FP8 weights: a folder, a file or a name on the Hub.
        optimizer: an optimizer, or a list or a dict of them, as was given to `save`.
        revision, token: for a name on the Hub: its branch, tag or commit, and the token that may read it.

    Raises:
        Error: on every rank, with the model and the optimizer unchanged.
    """
    background.finish()
    state = State(model)
    channel = MeshChannel(state.mesh, state.stage)
    job = _Load(state, optimizer, channel)
    with torch.inference_mode(False), torch.no_grad(), static_scales.rewriting(state.model), job.offloaded:
        channel.agree(lambda: job.check(path, revision, token), _compare)
        channel.agree(job.measure_base, _compare_bases)
        finer = channel.agree(job.make_ready, _common_blocks)
        channel.agree(lambda: job.read(finer.get(job.stage, {})))
    return job.extra


class _Found(NamedTuple):
    """From each rank to the coordinator."""

    stage: int | None
    path: Path
    token: str | None
    is_joint: bool  # with other stages


class _Base(NamedTuple):
    """The stored weights that a checkpoint has left out, as one rank sees them."""

    stage: int | None
    path: Path
    own: fingerprints.Fingerprints  # of the model's shards
    saved: fingerprints.Fingerprints  # what they should add up to, from a stage's first rank


def _compare(found: dict[int, _Found]) -> None:
    tokens = collections.defaultdict(set)
    for each in found.values():
        for together in (each.stage, each.path) if each.is_joint else (each.stage,):
            tokens[together].add(each.token)
            if len(tokens[together]) > 1:
                raise Error(
                    f"The ranks have found different saves in {each.path}. If a save was just replacing it, load "
                    "again. Else copy the whole folder again, with all its stages."
                )


def _compare_bases(found: dict[int, _Base]) -> None:
    for each in (each for each in found.values() if each.saved):
        own = fingerprints.total(other.own for other in found.values() if other.stage == each.stage)
        if differing := [name for name, saved in each.saved.items() if not fingerprints.are_same(own[name], saved)]:
            raise Error(
                f"{each.path} was saved without its stored weights, and with other values in {listed(differing)}. "
                "Load the base model that it was trained on first, with the same backend and dtype."
            )


def _common_blocks(needed: dict[int, tuple[int | None, dict[str, Block]]]) -> dict[int | None, dict[str, Block]]:
    """The ranks of a stage must hold their shards of a weight in the same."""
    agreed: dict[int | None, dict[str, Block]] = {}
    for stage, finer in needed.values():
        known = agreed.setdefault(stage, {})
        known |= {name: blocks.common_block([block, known.get(name, block)]) for name, block in finer.items()}
    return agreed


class _Load:
    def __init__(self, state: State, optimizer: Any, channel: MeshChannel) -> None:
        self.state, self.optimizer, self.stage = state, optimizer, None if state.stage is None else int(state.stage)
        self.index, self.count = channel.stage_ranks.index(channel.rank), len(channel.stage_ranks)
        self.checkpoint: Checkpoint | None = None
        self.extra: Any = None
        self.finer: dict[str, Block] = {}
        self.offloaded = contextlib.ExitStack()

    def check(self, given: str | os.PathLike[str], revision: str | None, token: hub.Token) -> _Found:
        is_remote = self.optimizer is None and hub.is_name(given)
        if revision is not None and not is_remote:
            raise Error(f"revision= is for a name on the Hub, and {given} is read from this machine. Leave it unset.")
        path = importing.download(str(given), revision, token) if is_remote else folders.local_path(given)
        self.path = path
        folder = own if (own := manifest.stage_folder(path, self.stage)).exists() else path
        is_named = folder.name == manifest.NAME
        folder = folder.parent if is_named else folder
        if not folder.exists():
            raise Error(f"{folder} does not exist. Pass a folder or a file on this machine, or a name on the Hub.")
        if self.offloaded.enter_context(offloading.onloaded(self.state.model)):
            self.state.refresh()
        found = _Found(self.stage, path, None, False)
        listing = manifest.path_in(folder)
        is_saved = listing.exists() and (is_named or not self._is_outdated(listing))
        joined = [] if is_saved or any(folder.glob("*.safetensors")) else stages.manifests_in(folder)
        if joined and (self.optimizer is not None or self.stage is not None):
            raise Error(
                f"{folder} holds {len(joined)} stages of a pipeline. Resume it with the same stages, or load the "
                "weights into the whole model, without an optimizer."
            )
        if is_saved or joined:
            self._check_checkpoint(listing, joined)
            content = self.checkpoint.content if self.checkpoint else {}
            found = found._replace(token=content.get("token"), is_joint="first_stage" in content)
        elif any(folder.glob("rank*-*.safetensors")) and not folders.model_weights(folder):
            raise Error(
                f"{listing} is missing: the save did not finish, or the file was not copied. "
                "Copy the whole folder, or load an earlier checkpoint."
            )
        else:
            optimizers.check(self.optimizer, self.state, {})
            self.published = importing.FileImport(self.state, folder, self.index, self.count)
            self.changes = self.published.changes
            found = found._replace(token=snapshot.commit if (snapshot := hub.snapshot_of(path)) else None)
        self.buffers = materializing.computed_buffers(self.state)
        return found

    def _is_outdated(self, listing: Path) -> bool:
        """A save refuses a folder with a model's weights, so any that are there now were written after it."""
        later = folders.model_weights(listing.parent)
        if not later or "base" not in manifest.read(listing):  # older saves took any folder
            return False
        if self.optimizer is not None:
            raise Error(
                f"{later[0]} was written after {listing}. To resume from the checkpoint, pass that file's path."
            )
        return True

    def _check_checkpoint(self, listing: Path, joined: list[Path]) -> None:
        state = self.state
        try:
            checkpoint = self.checkpoint = stages.JoinedStages(joined) if joined else Checkpoint(listing)
            if self.index == 0:  # the others look only at the files that they need
                checkpoint.check_sizes()
            self.changes = matching.following(state, checkpoint.content)
            matching.check(state, listing.parent, checkpoint.content, {plain(name) for name in self.changes.names})
            optimizers.check(self.optimizer, state, checkpoint.optimizers)
            if self.changes.names:
                warn(
                    f"{listed(self.changes.names)} changes between float and FP8, to be as it was saved. "
                    "fp8bridge.report() shows the result."
                )
            self.extra_tree, other_count = checkpoint.extra_of(self.index, self.count)
            if other_count:
                saved = f"Each of {other_count} ranks saved an extra of its own."
                warn(f"{saved} On {self.count}, all get the first rank's.")
            self.origin = Origin(**checkpoint.content["origin"]) if "origin" in checkpoint.content else None
            self.companions, self.weights = Companions(checkpoint, state), Weights(checkpoint, state)
            self.finer = self.weights.check(self.companions)
            optimizers.visit(self.optimizer, state, checkpoint.optimizers, self.companions.check)
            trees.decode([self.extra_tree, *checkpoint.content["objects"].values()], self.companions.check, state)
        except (
            KeyError,
            IndexError,
            TypeError,
            ValueError,
            AttributeError,
            ZeroDivisionError,
            RecursionError,
        ) as error:
            raise Error(f"{listing} is damaged ({error!r}). Copy it again.") from error
        except (Error, OSError) as error:
            if self.checkpoint and self.checkpoint.is_outdated():
                raise Error(f"A save has replaced {listing} while it was being read. Load again.") from error
            raise

    def measure_base(self) -> _Base:
        """A float weight that is about to be stored counts with its codes, which takes a collective."""
        saved = self.checkpoint.content.get("base", {}) if self.checkpoint else {}
        weights = {name: self.state.tensors[name] for name in saved}
        schemes = {target.place: scheme for target, scheme in self.changes.to_fp8.items()}
        for name in saved:
            if scheme := schemes.get(place := self.state.place(name)):
                weights[name] = adapters.stored(*place, weights[name], scheme, None)
        return _Base(self.stage, self.path, fingerprints.of_shards(weights, self.count), {} if self.index else saved)

    def make_ready(self) -> tuple[int | None, dict[str, Block]]:
        """Gives the model memory, and the file's choice of layers. Returns the weights that need other blocks."""
        self.names = self.state.parameter_names()
        materializing.materialize(self.state, self.buffers)
        if self.changes.names:
            self.state.raw, self.state.tensors = {}, {}  # or the weights that are replaced would stay alive
            conversion.follow(self.state.model, self.changes)
            self.state.refresh()
            self.finer = self.weights.check(self.companions) if self.checkpoint else {}
        return self.stage, self.finer

    def read(self, finer: dict[str, Block]) -> None:
        state, objects = self.state, {}
        # What was made under inference_mode can be written to only there.
        writing = torch.inference_mode(any(map(storing.is_inference, state.tensors.values())))
        with writing, torch.no_grad():
            if self.checkpoint is None:
                self.published.read()
            else:
                self.weights.read(self.companions, finer)
        if self.checkpoint is not None:
            read, content = self.companions.read, self.checkpoint.content
            objects = {name: trees.decode(value, read, state) for name, value in content["objects"].items()}
            optimizers.follow_parameters(self.optimizer, self.names, state)
            optimizers.restore(self.optimizer, state, self.checkpoint.optimizers, read)
            self.extra = trees.decode(self.extra_tree, read, state)
            if self.origin is not None:
                records.update(origin.holder_in(state.model), origin=self.origin)
        # The values are in place. This is for the hooks of FSDP, of the backend and of the model itself.
        with writing, torch.no_grad():
            load_state_dict(state.model, {key: objects.get(plain(key), value) for key, value in state.raw.items()})
        if self.checkpoint is not None:
            casts = self.weights.casts.items()
            dithering.restore(state.model, {state.place(name): each for name, each in casts if name in state.tensors})
        self.offloaded.close()
