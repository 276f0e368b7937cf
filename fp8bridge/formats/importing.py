"""Reading a published model's files into a model that is built already, and may be prepared or sharded."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.errors import Error, warn
from fp8bridge.formats import conversions, filling, lookup, side_files
from fp8bridge.formats.coded import Coded
from fp8bridge.formats.published import Published
from fp8bridge.formats.state import HIDDEN, State, listed
from fp8bridge.kernels.formats import FLOAT_DTYPES, is_finite
from fp8bridge.layers import experts
from fp8bridge.parallel import dtensors
from fp8bridge.planning import marks, reasons, targets
from fp8bridge.planning.reasons import Skip, Way
from fp8bridge.tensor.wrappers import is_fp8


class Contents:
    """What a file has for each of a model's tensors, worked out on the meta device."""

    def __init__(self, model: nn.Module, file: Published, names: Any, rules: Sequence[Any]) -> None:
        self.model, self.file = model, file
        self.found: dict[str, Tensor] = {}
        self.sources: dict[str, conversions.Source] = {}
        self.spare: list[str] = []
        for source in conversions.sources(model, file.tensors, names, rules):
            if source.name not in names:
                self.spare.append(source.name)
                continue
            try:
                made = source.tensors(model, lambda key: file.tensors[key].to("meta"))
            except (RuntimeError, ValueError, KeyError) as error:
                raise Error(
                    f"{listed(source.all_keys)} in {file.where} cannot be made into {source.name} ({error}). "
                    "Some may be missing: download the model again."
                ) from error
            self.found |= made
            self.sources |= dict.fromkeys(made, source)
        self.has_fp8 = any(isinstance(each, Coded) for each in self.found.values())

    def read(self, name: str) -> Tensor:
        return self.sources[name].tensors(self.model, self.file.read)[name]

    def parts(self, name: str, target: Tensor) -> Iterator[filling.Part]:
        """Experts that are saved one by one are read so too, and only those that this rank holds."""
        source, box, like = self.sources[name], dtensors.box(target), self.found[name]
        if not source.is_by_expert:
            yield filling.Part(self.read(name), box)
            return
        for index in box[0] or range(1):
            expert = source.expert(index).tensors(self.model, self.file.read)[name]
            if isinstance(expert, Coded) and isinstance(like, Coded):
                expert.scaling = like.scaling  # the input's scale is that of all experts
            elif isinstance(expert, Coded):  # others are float, or in another FP8 format
                expert = expert.to(torch.float32)
            yield filling.Part(expert, [range(bool(box[0])), *box[1:]])


class Import:
    """The constructor makes every check, and changes nothing."""

    def __init__(self, state: State, path: Path, index: int, count: int) -> None:
        self.state, self.where, model = state, path, state.model
        file = Published(lookup.weight_files(path)).decode()
        if any(map(state.is_calibrated, state.tensors)) or any(
            "2:4" in str(each["variant"]) for each in state.layers().values()
        ):
            raise Error("Calibration and sparsity depend on the weights. Load the weights first, and then prepare.")
        rules = conversions.loading_rules(model)
        self.contents = Contents(model, file, state.tensors, rules)
        self._check_names()
        self.untied = self._untied()
        self.floats = self._kept_in_float()
        stored = {
            name: (each.scaling, scheme)
            for name, each in self.contents.found.items()
            if isinstance(each, Coded) and is_fp8(dtensors.local_part(state.tensors[name]))
            if (scheme := adapters.existing_scheme(*self._place(name)))
        }
        filling.check(stored, path)
        file.check_codes(index, count)
        self._check_floats(index, count)

    def _check_floats(self, index: int, count: int) -> None:
        """One of `count` ranks' share of those that become FP8."""
        contents, state = self.contents, self.state
        found = (name for name in contents.found if name.rpartition(".")[0] in state.schemes)
        matrices = (name for name in found if contents.found[name].dim() > 1)
        keys = {key: name for name in matrices for key in contents.sources[name].all_keys}
        for key in [key for key in keys if not isinstance(contents.file.tensors[key], Coded)][index::count]:
            dtype = state.tensors[keys[key]].dtype
            if not is_finite(contents.file.read(key), dtype if dtype in FLOAT_DTYPES else None):
                raise Error(f"{key} in {self.where} holds NaN or inf. Load finite weights, or skip that layer.")

    def _place(self, name: str) -> filling.Place:
        return self.state.owner(name), name.rpartition(".")[2]

    def _check_names(self) -> None:
        state, found, other = self.state, self.contents.found, f"{self.where} is another model's"
        for name, each in found.items():
            if name not in state.tensors or each.shape != state.tensors[name].shape:
                own = list(state.tensors[name].shape) if name in state.tensors else "there"
                raise Error(f"{other}: {name} is {list(each.shape)}, not {own}. Build the model that was saved.")
        filled = {state.ties.get(name, name) for name in found}
        if missing := {name for name in state.tensors.keys() - filled - state.ties.keys() if HIDDEN not in name}:
            raise Error(f"{other}: it lacks {listed(missing)}. If that is tied, call model.tie_weights() first.")
        patterns: Any = getattr(state.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        ignorable = re.compile("|".join((*patterns, r"(inv_freq|position_ids|attn\.(masked_)?bias)$")))
        spare = [name for name in self.contents.spare if not ignorable.search(name)]
        # Only the head of another task may be left over. More layers, or a bias that the model has not, may not.
        prefix, layers = getattr(state.model, "base_model_prefix", None), {_without_numbers(n) for n in state.tensors}
        owners = {each for name in layers for each in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."))}
        if foreign := [name for name in spare if prefix is None or _without_numbers(name) in owners]:
            raise Error(f"{other}: it also has {listed(foreign)}. Build the model that was saved.")
        if spare:
            warn(f"The model has no use for {listed(spare)} in {self.where}.")

    def _untied(self) -> list[str]:
        """The tied tensors for which the file has values of their own. transformers keeps both too."""
        state, contents = self.state, self.contents
        pairs = [pair for pair in state.ties.items() if contents.found.keys() >= set(pair)]
        untied = [name for name, first in pairs if not _are_equal(contents.read(name), contents.read(first))]
        for name in untied:
            if state.owner(name) is state.owner(state.ties[name]) or fsdp.is_managed(state.owner(name)):
                raise Error(
                    f"{self.where} has different values for {name} and {state.ties[name]}, which this model ties. "
                    "Build it without that tie: with tie_word_embeddings=False, for a head."
                )
        if untied:
            warn(f"{self.where} has values of its own for {listed(untied)}, so that is no longer tied.")
        return untied

    def _kept_in_float(self) -> list[targets.Target]:
        """The stored layers that an FP8 file has in float. What only `include=` converts is quantized all the same."""
        model, contents = self.state.model, self.contents
        if not contents.has_fp8:
            return []
        found, names = targets.find(model), {self._place(name): name for name in contents.found}
        heads = reasons.heads(model, found)
        coded = {module for (module, _), name in names.items() if isinstance(contents.found[name], Coded)}
        floats = [
            each
            for each in found
            if each.module not in coded and (each.module, each.parameter) in names
            if is_fp8(dtensors.local_part(each.weight)) and not reasons.default_skip(each, heads, Way.STORING)
        ]
        for each in floats:
            if (scheme := marks.scheme_of(each)) and adapters.load(scheme.backend).rewrites_model:
                raise Error(f"{self.where} keeps {each.name} in float. Pass prepare that layer in skip=.")
        return floats

    def read(self) -> None:
        """The model must have memory by now."""
        state, contents = self.state, self.contents
        for name in self.untied:
            self._untie(name)
        filler = filling.Filler(state.model)
        for target in self.floats:
            filler.make_float((target.module, target.parameter))
            experts.revert(target.module)
            marks.leave(target, Skip.FLOAT_IN_FILE)
        state.refresh()
        state.raw, state.tensors = {}, {}  # or every replaced weight would stay alive
        for name in contents.found:
            self._fill(filler, name)
        state.refresh()
        side_files.remember_origin(state.model, contents.file.folder)

    def _fill(self, filler: filling.Filler, name: str) -> None:
        module, key = place = self._place(name)
        target = own_parameters(module).get(key)
        target = module.state_dict(keep_vars=True)[key] if target is None else target
        if not is_fp8(dtensors.local_part(target)):
            filling.copy_floats(target, self.contents.parts(name, target))
        elif self.state.ties.get(name) not in self.contents.found:
            filler.store(place, self.contents.parts(name, target))

    def _untie(self, name: str) -> None:
        module, key = self._place(name)
        tied = self.state.tensors[name]
        own = dtensors.with_local(tied, dtensors.local_part(tied).detach().clone())
        setattr(module, key, nn.Parameter(own, tied.requires_grad) if isinstance(tied, nn.Parameter) else own)
        if (
            getattr(self.state.model, "all_tied_weights_keys", {}).pop(name, None)
            and not self.state.model.all_tied_weights_keys
        ):
            self.state.model.config.tie_word_embeddings = False  # type: ignore[union-attr]


def _without_numbers(name: str) -> str:
    """Of the module that owns a tensor."""
    return re.sub(r"\b\d+\b", "*", name.rpartition(".")[0])


def _are_equal(first: Tensor, second: Tensor) -> bool:
    first, second = (each.to(torch.float32) if isinstance(each, Coded) else each for each in (first, second))
    return first.equal(second)
