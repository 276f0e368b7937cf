"""Reading a published model's files into a model that is built already, and may be prepared or sharded."""

import contextlib
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import adapters, records
from fp8bridge._torch import fsdp
from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats import conventions, weight_conversions
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read.model_files import ATTENTION_SCALE, CONFIG_FILES, ModelFiles, config_in
from fp8bridge.formats.read.reader import FileReader
from fp8bridge.formats.source import accounting, origin
from fp8bridge.io import hub, lookup, side_files
from fp8bridge.kernels.scaling import FLOAT_DTYPES, is_finite
from fp8bridge.parallel import dtensors
from fp8bridge.planning import conversion
from fp8bridge.planning.state import HIDDEN, State
from fp8bridge.tensor.wrappers import is_fp8


def download(name: str, revision: str | None, token: hub.Token) -> Path:
    """Downloads a model from the Hub. What is neither FP8 nor float is refused before its weights are fetched."""
    path = hub.download(name, revision, token, CONFIG_FILES, lambda folder: conventions.layout_of(*config_in(folder)))
    if token and (snapshot := hub.snapshot_of(path.parent)):  # an export will not have the token
        with contextlib.suppress(OSError):  # it says then what it lacks
            hub.fetch_more(snapshot, side_files.travelling, token)
    return path


class FileImport:
    """Loads published files into a built model. The constructor makes every check, and changes nothing."""

    def __init__(self, state: State, path: Path, index: int, count: int) -> None:
        self.state, self.where, model = state, path, state.model
        file = ModelFiles(lookup.weight_files(path)).decode()
        if any(map(state.is_calibrated, state.tensors)) or any(
            "2:4" in str(each["variant"]) for each in state.layers().values()
        ):
            raise Error("Calibration and sparsity depend on the weights. Load the weights first, and then prepare.")
        reader = self.reader = FileReader(model, file, weight_conversions.loading_rules(model, file.tensors), state)
        self.origin = origin.described(reader)
        self._check_names()
        self.untied = self._untied()
        matrices = {state.place(name): name for name, each in reader.found.items() if each.dim() > 1}
        coded = {module for (module, _), name in matrices.items() if isinstance(reader.found[name], FileFp8Tensor)}
        in_fp8 = {place: place[0] in coded for place in matrices if coded}  # a module's stacks go together
        self.changes = conversion.following(model, in_fp8, "inference")
        if stuck := [each.name for each in self.changes.stuck]:
            raise Error(f"{path} keeps {listed(stuck)} in float. Pass prepare that layer in skip=.")
        schemes = {place: adapters.existing_scheme(*place) for place in matrices if place[0] in coded}
        stored = {place: each for place, each in schemes.items() if each and each.mode == "inference"}
        reader.check(stored | {each.place: scheme for each, scheme in self.changes.to_fp8.items()}, index, count)
        self._check_floats(index, count)

    def _check_floats(self, index: int, count: int) -> None:
        """Refuses NaN or inf in the floats that will become FP8. It reads one of `count` ranks' share of them."""
        reader, state = self.reader, self.state
        found = (name for name in reader.found if name.rpartition(".")[0] in state.schemes)
        matrices = (name for name in found if reader.found[name].dim() > 1)
        keys = {key: name for name in matrices for key in reader.sources[name].all_keys}
        for key in [key for key in keys if not isinstance(reader.file.tensors[key], FileFp8Tensor)][index::count]:
            dtype = state.tensors[keys[key]].dtype
            if not is_finite(reader.file.read(key), dtype if dtype in FLOAT_DTYPES else None):
                raise Error(f"{key} in {self.where} holds NaN or inf. Load finite weights, or skip that layer.")

    def _check_names(self) -> None:
        state, found, other = self.state, self.reader.found, f"{self.where} is another model's"
        for name, each in found.items():
            if name not in state.tensors or each.shape != state.tensors[name].shape:
                own = list(state.tensors[name].shape) if name in state.tensors else "there"
                raise Error(f"{other}: {name} is {list(each.shape)}, not {own}. Build the model that was saved.")
        filled = {state.ties.get(name, name) for name in found}
        if missing := {name for name in state.tensors.keys() - filled - state.ties.keys() if HIDDEN not in name}:
            raise Error(f"{other}: it lacks {listed(missing)}. If that is tied, call model.tie_weights() first.")
        if foreign := self._foreign():
            raise Error(f"{other}: it also has {listed(foreign)}. Build the model that was saved.")
        if left := [key for keys in self.reader.spare.values() for key in keys if key in self.origin.left]:
            warn(f"The model has no use for {listed(left)} in {self.where}.")

    def _foreign(self) -> list[str]:
        """Returns the file's layers and biases that the model lacks, but for layers for speculative decoding."""
        model, config = self.state.model, self.origin.config
        patterns: Any = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        ignorable = re.compile("|".join((*patterns, accounting.RECOMPUTED.pattern, ATTENTION_SCALE.pattern)))
        spare = [name for name in self.reader.spare if not ignorable.search(name)]
        if (prefix := getattr(model, "base_model_prefix", None)) is None:
            return spare
        if accounting.text_option(config, "num_nextn_predict_layers") and not accounting.has_other_depth(model, config):
            spare = [name for name in spare if name.rpartition(".")[0] in self.state.modules]
        layers = {_without_numbers(name) for name in self.state.tensors}
        owners = {each for name in layers for each in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."))}
        return [name for name in spare if _without_numbers(name) in owners and name.endswith((".weight", ".bias"))]

    def _untied(self) -> list[str]:
        """Returns the tied tensors for which the file has values of their own. transformers keeps both too."""
        state, reader = self.state, self.reader
        pairs = [pair for pair in state.ties.items() if reader.found.keys() >= set(pair)]
        untied = [name for name, first in pairs if not are_equal(reader.read(name), reader.read(first))]
        for name in untied:
            if state.owner(name) is state.owner(state.ties[name]) or fsdp.is_managed(state.owner(name)):
                raise Error(
                    f"{self.where} has different values for {name} and {state.ties[name]}, which this model ties. "
                    "Build it without that tie: with tie_word_embeddings=False, for a head."
                )
        if untied:
            warn(f"{self.where} has values of its own for {listed(untied)}, so that is no longer tied.")
        return untied

    def read(self) -> None:
        """Fills the model from the files. The model must have memory by now."""
        state, reader = self.state, self.reader
        for name in self.untied:
            self._untie(name)
        state.refresh()
        state.raw, state.tensors = {}, {}  # or every replaced weight would stay alive
        for name in reader.found:
            if not (state.ties.get(name) in reader.found and is_fp8(dtensors.local_part(reader.target(name)))):
                reader.fill(name)
        state.refresh()
        records.update(state.model, origin=self.origin)

    def _untie(self, name: str) -> None:
        module, key = self.state.place(name)
        tied = self.state.tensors[name]
        own = dtensors.with_local(tied, dtensors.local_part(tied).detach().clone())
        setattr(module, key, nn.Parameter(own, tied.requires_grad) if isinstance(tied, nn.Parameter) else own)
        if (
            getattr(self.state.model, "all_tied_weights_keys", {}).pop(name, None)
            and not self.state.model.all_tied_weights_keys
        ):
            self.state.model.config.tie_word_embeddings = False  # type: ignore[union-attr]


def _without_numbers(name: str) -> str:
    """Returns the name of the module that owns a tensor, with a star for each number."""
    return re.sub(r"\b\d+\b", "*", name.rpartition(".")[0])


def are_equal(first: Tensor, second: Tensor) -> bool:
    first, second = (each.to(torch.float32) if isinstance(each, FileFp8Tensor) else each for each in (first, second))
    return first.equal(second)
