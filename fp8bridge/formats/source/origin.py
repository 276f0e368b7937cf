"""Where a model came from, and what of that source it does not hold.

It is a reference, with checksums that tell whether the source has changed. Copies, pickles and checkpoints keep it.
`carried_tensors.py` and `carried_files.py` put the rest back into what is written.
"""

import contextlib
import dataclasses
import functools
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import records
from fp8bridge.errors import Error
from fp8bridge.formats import conventions, weight_conversions
from fp8bridge.formats.conventions import mxfp4
from fp8bridge.formats.conventions.protocol import ScaleLayout
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read import model_files
from fp8bridge.formats.read.reader import FileReader
from fp8bridge.formats.source import accounting
from fp8bridge.io import files, hub, lookup, side_files
from fp8bridge.kernels.scaling import BLOCK_WIDTH, PER_TILE
from fp8bridge.parallel import dtensors
from fp8bridge.parallel.agreement import MeshChannel
from fp8bridge.planning.state import State, without_adapter
from fp8bridge.tensor.wrappers import as_floats

_SAMPLE = 4096  # elements of a tensor
_SAME_LINEAGE = 0.7  # the cosine that tuned weights keep, and that weights of another run do not reach

# Not on the model itself, whose pickles would then need fp8bridge.
_plainly_loaded: "weakref.WeakKeyDictionary[nn.Module, list[Path]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Origin:
    """Describes a model's source. Pickled models name this class, and checkpoints hold its fields as JSON."""

    folder: str = ""
    weight_files: Sequence[str] = ()  # none, if the model has only its config from there
    checksum: int | None = None  # of the first of those
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    quantization: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tensors: Mapping[str, int] = dataclasses.field(default_factory=dict)  # the unused ones, with checksums
    files: Mapping[str, int] = dataclasses.field(default_factory=dict)  # likewise
    left: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the tensors and files that do not travel
    input_scales: Mapping[str, float] = dataclasses.field(default_factory=dict)  # by the key of their weight
    largest_input_scales: Mapping[str, float] = dataclasses.field(default_factory=dict)  # by its name in the model
    short_blocks: Sequence[str] = ()  # the keys of the FP8 weights whose last block is not whole
    single_experts: Sequence[str] = ()  # their projections, if transformers has no rule that stacks them
    from_mxfp4: Sequence[str] = ()  # the modules whose weights the source holds in four bits

    @functools.cached_property
    def layout(self) -> ScaleLayout:
        return conventions.layout_of(self.quantization, self.folder)

    def without_static_scales(self) -> "Origin":
        tensors = {key: each for key, each in self.tensors.items() if not model_files.ATTENTION_SCALE.search(key)}
        return dataclasses.replace(self, tensors=tensors, input_scales={}, largest_input_scales={})

    def carried(self) -> dict[str, list[str]]:
        scales = [f"{key.removesuffix('.weight')}.input_scale" for key in self.input_scales]
        keys = [f"quantization_config.{key}" for key in conventions.unknown_keys(self.quantization)]
        found = {"tensors": [*self.tensors, *scales], "config keys": keys, "files": list(self.files)}
        return {kind: names for kind, names in found.items() if names}


def of(model: nn.Module) -> Origin:
    """Returns the origin that `pin` or `pin_all` has noted. If neither has seen the model, it is looked for now."""
    return records.of(model).origin or _search(model)


def agreed(state: State) -> Origin:
    """Returns the origin that the first rank has, which may be the only one that has read the weights."""
    channel = MeshChannel(state.mesh)
    found: Origin = channel.agree(lambda: of(state.model) if channel.rank == channel.stage_ranks[0] else None, _first)
    return found


def _first(origins: dict[int, Origin | None]) -> Origin | None:
    return next(filter(None, origins.values()))


def holder_in(model: nn.Module) -> nn.Module:
    """Returns the module that has the origin, or would have it: a wrapper has no config of its own."""
    return next((each for each in model.modules() if records.of(each).origin or "config" in vars(each)), model)


def known_in(model: nn.Module) -> Origin | None:
    origin: Origin | None = records.of(holder_in(model)).origin
    return origin


def pin(reader: FileReader) -> None:
    records.update(reader.model, origin=described(reader))


def note_plain_load(model: nn.Module, paths: Sequence[str]) -> None:
    _plainly_loaded[model] = [Path(each).absolute() for each in paths]


def pin_all(model: nn.Module) -> None:
    """Notes the origin of each model inside this one that `from_pretrained` has loaded by itself."""
    if records.of(model).origin is not None:
        return
    if "config" not in vars(model):
        for child in model.children():
            pin_all(child)
    elif (origin := _search(model)).folder:
        records.update(model, origin=origin)


def described(reader: FileReader) -> Origin:
    file, origin = reader.file, _of_folder(reader.file.folder, reader.file.paths)
    carried, left = accounting.unused(reader.model, (k for keys in reader.spare.values() for k in keys), origin.config)
    if not origin.config:  # a single file, which may hold other models too
        carried = [key for key in carried if model_files.ATTENTION_SCALE.search(key)]
    coded = {key: each for key, each in file.tensors.items() if isinstance(each, FileFp8Tensor)}
    singles = weight_conversions.single_experts(coded, weight_conversions.rules_of(reader.model))
    in_tiles = {key: each.shape for key, each in coded.items() if each.recipe.weight.block == PER_TILE}
    packed = (
        name for name, each in reader.sources.items() if isinstance(file.tensors[each.all_keys[0]], mxfp4.Mxfp4Tensor)
    )
    return dataclasses.replace(
        origin,
        from_mxfp4=list(dict.fromkeys(name.rpartition(".")[0] for name in packed)),
        tensors={key: checksum(file.read(key)) for key in carried if file.paths},
        left={**origin.left, **left},
        input_scales=input_scales_of(coded),
        largest_input_scales=input_scales_of(reader.found),
        short_blocks=[key for key, shape in in_tiles.items() if any(size % BLOCK_WIDTH for size in shape[-2:])],
        single_experts=singles if weight_conversions.stacking_rules(reader.model, singles) else (),
    )


def input_scales_of(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    recipes = {key: each.recipe for key, each in tensors.items() if isinstance(each, FileFp8Tensor)}
    return {key: each.input_scale for key, each in recipes.items() if each.input_scale}


def checksum(tensor: Tensor) -> int:
    """Returns a checksum over a sample of a tensor's values, which is the same under any convention."""
    head = tensor[:2] if tensor.dim() > 1 else tensor
    values = head.dequantized(torch.float32) if isinstance(head, FileFp8Tensor) else head
    return zlib.crc32(files.as_bytes(values.flatten()[:_SAMPLE].real.double()), tensor.numel())


def _of_folder(folder: Path | None, paths: Sequence[Path]) -> Origin:
    """Describes a source folder. One with no config is not the model's own, so its other files are ignored."""
    if folder is None:
        return Origin()
    weights = [path.relative_to(folder).as_posix() for path in paths if path.is_relative_to(folder)]
    folder, quantization = folder.absolute(), model_files.config_in(folder)[0] or {}
    if not (folder / "config.json").is_file():
        return Origin(str(folder), weights, quantization=quantization)
    names, left = side_files.in_folder(folder, weights)
    checksums = {}
    for name in names:
        try:
            checksums[name] = side_files.checksum(folder / name)
        except OSError as error:
            left[name] = f"it cannot be read ({error.strerror})"
    first = side_files.checksum(folder / weights[0]) if weights and not hub.snapshot_of(folder) else None
    config = files.read_json(folder / "config.json")
    return Origin(str(folder), weights, first, config, quantization, files=checksums, left=left)


def _search(model: nn.Module) -> Origin:
    """Looks for the files that a model was loaded from.

    Its config names a folder or a repository, but not the commit, nor whether the weights came from there too.
    """
    name = str(records.of(model).folder or getattr(vars(model).get("config"), "_name_or_path", None) or "")
    folders = [Path(name)] if name and Path(name).is_dir() else hub.cached_snapshots(name)
    matches, left = [], {}
    for paths in [_plainly_loaded[model]] if model in _plainly_loaded else _weights_in(folders):
        try:
            if (file := model_files.opened(paths)) is not None:
                rules = weight_conversions.loading_rules(model, file.decode().tensors)
                reader = FileReader(model, file, rules, with_wrapped=True)
                matches.append((1.0 if model in _plainly_loaded else _likeness(reader), described(reader)))
        except (Error, OSError, RuntimeError) as error:  # GPTQ, say, which a loader has expanded
            left = {"any unused tensors": f"the weights could not be compared with the model's ({error})"}
    likeness, best = max(matches, key=lambda match: match[0], default=(0.0, None))
    if best is not None and likeness > _SAME_LINEAGE:
        return best
    with contextlib.suppress(Error, OSError):
        beside = _of_folder(folders[0], next(_weights_in(folders[:1]), [])) if folders else Origin()
        return dataclasses.replace(beside, weight_files=(), quantization={}, left={**beside.left, **left})
    return Origin()


def _weights_in(folders: Sequence[Path]) -> Iterator[list[Path]]:
    for folder in folders:
        with contextlib.suppress(Error):
            yield lookup.weight_files(folder)


@torch.no_grad()
def _likeness(reader: FileReader) -> float:
    """Returns the mean cosine of the model's and the file's first rows, over a few of this rank's matrices."""
    own = {without_adapter(name): each for name, each in reader.model.named_parameters()}
    names = [name for name, each in reader.found.items() if name in own and each.shape == own[name].shape]
    names = [name for name in names if own[name].dim() == 2 and not own[name].is_meta]
    cosines = []
    for name in names[:: len(names) // 16 + 1]:
        rows, columns = dtensors.box(own[name])
        theirs = reader.read(name)[rows.start : rows.stop, columns.start : columns.stop][:4].to(torch.float32)
        ours = dtensors.local_part(own[name])[:4]
        if theirs.any() and ours.shape == theirs.shape and not model_files.is_raw_fp8(ours):
            ours = as_floats(ours).to("cpu", torch.float64)
            cosines.append(float(torch.cosine_similarity(ours.flatten(), theirs.flatten().double(), 0, 1e-30)))
    is_offloaded = "hf_device_map" in vars(reader.model)  # and so has been loaded, although it shows no values
    return sum(cosines) / len(cosines) if cosines else float(is_offloaded)
