"""The conversion of one model: planned as `prepare` and `export` plan, and then run a tensor at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8bridge import adapters, kernels, preparing
from fp8bridge.converter.options import FLOAT, Options
from fp8bridge.converter.skeletons import Other
from fp8bridge.converter.source import SourceModel
from fp8bridge.converter.tuning import Tuning
from fp8bridge.errors import Error
from fp8bridge.formats import weight_conversions
from fp8bridge.formats.conventions.comfyui import COMFYUI, ComfyUi
from fp8bridge.formats.conventions.diffusers_folder import DIFFUSERS
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.weight_conversions import SavedGroup
from fp8bridge.formats.write import format_choice, towers
from fp8bridge.formats.write.transformers_preview import HUB
from fp8bridge.formats.write.writer import FileWriter, updated
from fp8bridge.kernels.scaling import check_codes, grid, has_finite_scales
from fp8bridge.planning import targets
from fp8bridge.planning.plan import Request
from fp8bridge.planning.state import State
from fp8bridge.tensor import blocks
from fp8bridge.tensor.wrappers import is_fp8, unpack

_SAMPLE = 2**16  # elements of each matrix, in whole rows, on which its error is measured


class Step(NamedTuple):
    """A group of the writer's, or one of its experts."""

    group: SavedGroup
    size: int  # of its output, in bytes
    expert: int | None = None
    keys: Mapping[str, str] = {}  # the expert's own, for those of the first


class ConvertJob:
    """The constructor makes every decision and writes nothing."""

    def __init__(self, source: SourceModel, options: Options) -> None:
        self.source, self.options, self.reader = source, options, source.reader
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.skipped: dict[str, str] = {}
        self.worst = ("", 0.0)  # the weight that is furthest from the source's, and its relative error
        self._check_format()
        self.tuning = None if options.adapter is None else Tuning(options.adapter, source.model)
        self.tuned = set() if self.tuning is None else self.tuning.names
        if self.tuned:
            source.drop_static_scales()
            self.reader = source.reader
        if options.format != FLOAT:
            self._prepare()
        self.state = state = State(source.model)
        self.names = self._names_in_file()
        state.tensors = {name: each for name, each in state.tensors.items() if name in self.names}
        state.untie(self.tuned & state.tensors.keys())
        self.writer = self._writer()
        self.steps = [step for group in self.writer.groups for step in self._steps(group)]

    def _check_format(self) -> None:
        format, where = self.options.format, self.source.file.where
        if format not in (None, FLOAT, COMFYUI) and self.source.is_diffusers != (format == DIFFUSERS):
            library = "diffusers" if self.source.is_diffusers else "transformers"
            raise Error(f"{where} is a model of {library}, which cannot load format={format!r}. Leave format unset.")

    def _prepare(self) -> None:
        """Leaves each stored weight on the meta device, with the blocks and the recipe that it would get."""
        model, options = self.source.model, self.options
        options.keep_codes(self.source.file)
        self.reader = reader = self.source.new_reader() if options.format == HUB else self.reader
        recipe, found = options.recipe_for(reader.file), targets.find(model)
        by_file = reader.decisions(found, "the model's file has no such weight")
        in_towers = set() if options.format == COMFYUI else towers.modules_of(model)
        by_file |= {each.place: by_file.get(each.place) or towers.REASON for each in found if each.module in in_towers}
        choice: dict[str, Any] = {"skip": options.skip, "include": options.include, "by_file": by_file}
        request = Request(adapters.DEFAULT, None, "inference", recipe, **choice, is_for_files=True)
        plan = preparing.planned(model, request, lambda plan: reader.check_schemes(plan.schemes_by_place()))
        preparing.apply(model, plan, recipe)
        for target, reason in plan.skipped:
            is_unknown = isinstance(target.module, Other)
            self.skipped[target.name] = "not known to be a linear layer" if is_unknown else str(reason)
        for name, each in reader.found.items():
            if isinstance(each, FileFp8Tensor) and is_fp8(reader.target(name)):
                reader.replacer.replace(*reader.place(name), reader.as_stored(name, [each], "meta"))

    def _names_in_file(self) -> dict[str, str]:
        """For each tensor that the file has, the name that it has it under, which may be that of a tied one."""
        tensors = self.state.tensors
        tied = {id(tensors[name]): name for name in self.reader.found}
        return {
            name: name if name in self.reader.found else tied[id(each)]
            for name, each in tensors.items()
            if id(each) in tied
        }

    def _writer(self) -> FileWriter:
        state, origin, format = self.state, self.source.origin, self.options.format
        if format == FLOAT and not self.source.has_config:
            return FileWriter(state, ComfyUi(), origin)
        # A folder of diffusers' may hold only embeddings or convolutions in FP8, which no engine would take.
        is_export = format != FLOAT and not self.source.is_diffusers
        return format_choice.chosen(state, origin, None if format == FLOAT else format, is_export)

    def _steps(self, group: SavedGroup) -> list[Step]:
        """Experts that both files have one by one are converted so, because a stack can take many gigabytes."""
        size, name = sum(self._size(name, group.keys[0] in self.writer.served) for name in group.names), group.names[0]
        if group.is_converted and len(group.names) == 1 and self.reader.sources[self.names[name]].is_by_expert:
            rules = self.writer.loading_rules
            (written,) = weight_conversions.sources(self.source.model, group.keys, group.names, rules)
            if written.is_by_expert:
                first, count = written.expert(0).all_keys, len(self.state.tensors[name])
                keys = (dict(zip(first, written.expert(index).all_keys, strict=True)) for index in range(count))
                return [Step(group, size // count, index, own) for index, own in enumerate(keys)]
        return [Step(group, size)]

    def _size(self, name: str, is_served: bool) -> int:
        own: Tensor = self.state.tensors[name]
        found = self.reader.found[self.names[name]]
        if is_served:
            return own.numel() + 4 * math.prod(grid(unpack(own).codes.shape, self.writer.weights[name].cast.block))
        return own.numel() * (own if isinstance(found, FileFp8Tensor) else found).itemsize

    @property
    def size(self) -> int:
        """Of the weights that it writes. A carried tensor counts as a float of two bytes, at least."""
        carried = self.writer.carried.on_meta().values()
        return sum(step.size for step in self.steps) + sum(each.numel() * max(each.itemsize, 2) for each in carried)

    def floats(self) -> dict[str, str]:
        """The layers that are written in float, with the reasons."""
        return self.skipped | {name.rpartition(".")[0]: reason for name, reason in self.writer.floats.items()}

    @torch.no_grad()
    def run(self, step: Step) -> dict[str, Tensor]:
        wholes = {name: self._whole(name, step) for name in step.group.names}
        return self.writer.encoded(step.group, wholes, step.keys)

    def _whole(self, name: str, step: Step) -> Tensor:
        """Returns a tensor for the writer, which rounds those that are floats and are to be in FP8."""
        in_file, is_served = self.names[name], step.group.keys[0] in self.writer.served
        has_codes = isinstance(self.reader.found[in_file], FileFp8Tensor)
        if self.tuning is not None and name in self.tuned:
            values = self.tuning.applied(
                name, step.expert, lambda each: self._floats(self.names[each], step.expert, True)
            )
            if not values.isfinite().all():
                raise Error(f"{name} holds NaN or inf with the adapter. Pass one from before its run diverged.")
            if is_served and has_codes:
                stored = self._stored(in_file, step.expert)
                return updated(stored, values.to(stored.device), stored)
            return values if is_served else values.to(self.state.tensors[name].dtype)
        is_joined = len(step.group.names) > 1 and self.options.format == COMFYUI  # and then has one scale for all parts
        return (
            self._stored(in_file, step.expert)
            if is_served and (has_codes or not is_joined)
            else self._floats(in_file, step.expert)
        )

    def _parts(self, name: str, expert: int | None) -> Iterator[Tensor]:
        reader = self.reader
        if reader.sources[name].is_by_expert:
            experts = range(len(reader.found[name])) if expert is None else [expert]
            parts: Iterable[Tensor] = (reader.read_expert(name, index) for index in experts)
        else:
            parts = [reader.read(name)]
        for part in parts:
            if isinstance(part, FileFp8Tensor):
                check_codes(part.matrix(), f"{name} in {reader.file.where}")
            yield part

    def _floats(self, name: str, expert: int | None, is_exact: bool = False) -> Tensor:
        """The source's values, never rounded to FP8 on the way. Floats keep the dtype that they have there."""
        dtype = torch.float32 if is_exact else self.reader.target(name).dtype
        parts = [part.to(dtype) if isinstance(part, FileFp8Tensor) else part for part in self._parts(name, expert)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _stored(self, name: str, expert: int | None) -> Tensor:
        first = next(parts := self._parts(name, expert))
        stored = self.reader.as_stored(name, itertools.chain([first], parts), self.device)
        if not has_finite_scales(unpack(stored)):
            where = self.source.file.where
            raise Error(f"{name} in {where} holds NaN or inf. Convert finite weights, or skip that layer.")
        self.worst = max(self.worst, (name, _error(stored, first)), key=lambda pair: pair[1])
        return stored

    def progress(self) -> dict[str, Any]:
        """What the steps so far have found out, which a rerun needs."""
        writer = self.writer
        found = {"input_scales": sorted(writer.input_scales), "powers_of_two": writer.has_only_powers_of_two}
        return found | {"changed": writer.carried.changed, "worst": self.worst}

    def resume(self, progress: Mapping[str, Any]) -> None:
        writer = self.writer
        writer.input_scales, writer.has_only_powers_of_two = set(progress["input_scales"]), progress["powers_of_two"]
        writer.carried.changed, self.worst = progress["changed"], tuple(progress["worst"])


def _error(stored: Tensor, source: Tensor) -> float:
    """Relative, in L2, over the first run of rows that has any. Codes from a file are kept in all rows or in none."""
    matrix = unpack(stored)
    width = matrix.codes.shape[1]
    step, height = max(_SAMPLE // width, 1), source.numel() // width
    for start in range(0, 1 if isinstance(source, FileFp8Tensor) else height, step):
        stop = min(start + step, height)
        got = kernels.dequantize(blocks.cut(matrix, 0, start, stop), torch.float32).cpu()
        want = _rows(source, width, start, stop)
        if error := float(torch.dist(got, want) / want.norm().clamp(min=1e-30)):
            return error
    return 0.0


def _rows(source: Tensor, width: int, start: int, stop: int) -> Tensor:
    if isinstance(source, FileFp8Tensor):
        return kernels.dequantize(blocks.cut(source.matrix(), 0, start, stop), torch.float32)
    each = source[0].numel() // width if source.dim() > 2 else 1  # so that a strided stack is not copied whole
    some = source[start // each : -(-stop // each)].reshape(-1, width)
    return some[start % each :][: stop - start].float()
