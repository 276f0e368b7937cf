"""A diffusers pipeline: which of its components are converted, and the files of the others."""

import functools
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from torch import nn

from fp8bridge.converter.job import ConvertJob
from fp8bridge.converter.options import DIFFUSERS, FLOAT, Options
from fp8bridge.converter.source import SourceModel
from fp8bridge.errors import Error, NothingToConvertError, listed, warn
from fp8bridge.formats.read import importing
from fp8bridge.io import files, folders, hub, lookup, side_files
from fp8bridge.planning import selection, targets
from fp8bridge.planning.selection import Pattern, Way

# They are small, and their error shows directly in the picture or the sound.
_DECODERS = ("*vae*", "*vq*", "vocoder")
_OTHER_WEIGHTS = (
    "*.safetensors",
    "*.bin",
    "*.ckpt",
    "*.pt",
    "*.pth",
    "*.onnx*",
    "*.msgpack",
    "*.gguf",
    "*.index*.json",
)


def download(snapshot: hub.Snapshot) -> Path:
    """One set of weights for each component, and the files that travel with them."""
    present: list[str] = []

    def only_list(names: list[str]) -> list[str]:
        present.extend(names)
        return []

    folder = hub.fetch_more(snapshot, only_list)
    components = _components(folder)
    for name in components:
        if any(f"{name}/{each}" in present for each in lookup.NAMES):
            importing.download(Path(snapshot.repository, snapshot.inside, name).as_posix(), snapshot.commit, None)
    return hub.fetch_more(snapshot, lambda names: _side_files(names, components, True))


def _components(folder: Path) -> dict[str, str]:
    """Each one's library."""
    index = files.read_json(folder / lookup.PIPELINE_INDEX)
    found = {
        name: str(each[0]) for name, each in index.items() if isinstance(each, list) and len(each) == 2 and each[0]
    }
    if odd := [name for name in found if not name.isidentifier()]:
        raise Error(
            f"{folder / lookup.PIPELINE_INDEX} has a component {odd[0]!r}, which is no name. Download it again."
        )
    return found


def _side_files(names: Collection[str], components: Collection[str], is_published: bool) -> list[str]:
    """All but the sets of weights that loaders know by name, and the single files at the top."""
    visible = [name for name in names if "/." not in f"/{name}"]
    known = {name.partition("/")[0] for name in visible if name.partition("/")[2] in lookup.NAMES}
    light = {name for name in visible if not side_files.matches(name, _OTHER_WEIGHTS)}
    inside = [name for name in visible if "/" in name and name.partition("/")[0] in components]
    at_the_top = side_files.sorted_out([name for name in light if "/" not in name], (), is_published)[0]
    return [name for name in inside if name in light or name.partition("/")[0] not in known] + at_the_top


class Pipeline:
    """The constructor makes every decision and writes nothing."""

    def __init__(self, folder: Path, options: Options) -> None:
        if options.is_single_file:
            raise Error(f"{folder} is a whole pipeline. For a single file, pass the folder of one model in it.")
        self.folder, self.options, libraries = folder, options, _components(folder)
        if absent := [name for name in libraries if not (folder / name).is_dir()]:
            raise Error(f"{folder} lacks its component {absent[0]}. Download the pipeline again.")
        with_weights = [name for name in libraries if folders.model_weights(folder / name)]
        sources = {
            name: SourceModel(folder / name, False)
            for name in with_weights
            if libraries[name] in (DIFFUSERS, "transformers")
        }
        whole = nn.ModuleDict({name: each.model for name, each in sources.items()})
        selection.select(whole, targets.find(whole), Way.STORING, options.skip, options.include)  # it checks the globs
        self.jobs: dict[str, ConvertJob] = {}
        self.copied = {
            name: "its class is not one of diffusers' or transformers' models"
            for name in with_weights
            if name not in sources
        }
        for name, source in sources.items():
            self._decide(name, source)
        if not self.jobs:
            raise Error(
                f"Nothing to convert in {folder}: {'; '.join(f'{k}: {why}' for k, why in self.copied.items())}."
            )
        self.files = self._files(libraries)

    def _decide(self, name: str, source: SourceModel) -> None:
        options = self.options
        skip, include = (
            [_within(name, each) for each in selection.as_list(given)] for given in (options.skip, options.include)
        )
        modules = list(source.model.named_modules())
        is_included = any(matches(*pair) for matches in include for pair in modules)
        if options.format == FLOAT:
            self.jobs[name] = ConvertJob(source, options)
        elif side_files.matches(name, _DECODERS) and not (is_included or source.reader.has_fp8):
            self.copied[name] = "a decoder, converted only if named in include="
        else:
            format = None if source.is_diffusers or options.format == DIFFUSERS else options.format
            try:
                self.jobs[name] = ConvertJob(source, options._replace(format=format, skip=skip, include=include))
            except NothingToConvertError:
                if source.reader.has_fp8:
                    self.jobs[name] = ConvertJob(source, Options(None, FLOAT, None, None, False))
                else:
                    self.copied[name] = "every layer of it is skipped"

    def _files(self, components: Mapping[str, str]) -> dict[str, str]:
        """For each that is copied, its name in the source. The converted components have no variant, nor may these."""
        folder = self.folder
        names = [path.name for path in folder.glob("*") if path.is_file()]
        for name in components.keys() - self.jobs.keys():
            names += [f"{name}/{each}" for each in side_files.names_in(folder / name)]
        names = [name for name in names if not folders.WEIGHTS.fullmatch(Path(name).name)]
        found = {name: name for name in _side_files(names, components, hub.snapshot_of(folder) is not None)}
        for name in self.copied:
            entry = lookup.entry_in(folder / name)
            shards = lookup.listed_in(entry) if entry.suffix == ".json" else []
            found |= {f"{name}/{each}": f"{name}/{each}" for each in shards}
            variant = folders.variant_of(entry.name)
            found[f"{name}/{entry.name.replace(f'.{variant}.', '.')}"] = f"{name}/{entry.name}"
        if left := {path.name for path in folder.glob("[!.]*")} - found.keys() - components.keys():
            warn(f"{listed(left)} in {folder} is not written: it is no part of the pipeline. Copy it if you need it.")
        return found


def _within(component: str, pattern: Pattern) -> functools.partial[bool]:
    return functools.partial(_matches, component, pattern)


def _matches(component: str, pattern: Pattern, name: str, module: nn.Module) -> bool:
    """A pattern goes by the name in the whole pipeline."""
    whole = f"{component}.{name}".rstrip(".")
    if isinstance(pattern, str):
        return any(fnmatchcase(each, pattern) for each in selection.lineage(whole))
    return pattern(whole, module)
