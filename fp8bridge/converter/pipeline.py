"""A diffusers pipeline: which of its components are converted, and the files of the others."""

import functools
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from torch import nn

from fp8bridge.converter.job import ConvertJob
from fp8bridge.converter.options import FLOAT, Options
from fp8bridge.converter.source import SourceModel
from fp8bridge.errors import Error, NothingToConvertError, listed, warn
from fp8bridge.formats.conventions.diffusers_folder import DIFFUSERS
from fp8bridge.formats.read import importing
from fp8bridge.io import files, folders, hub, lookup, side_files
from fp8bridge.planning import selection, targets
from fp8bridge.planning.selection import Pattern, Way

# They are small, and their error shows directly in the picture or the sound.
_DECODERS = ("*vae*", "*vq*", "vocoder")


def download(snapshot: hub.Snapshot) -> Path:
    """One set of weights for each component, and the files that travel with them."""
    present: list[str] = []

    def only_list(names: list[str], fetch: side_files.PathOf) -> list[str]:
        present.extend(names)
        return []

    folder = hub.fetch_more(snapshot, only_list)
    components = _components(folder)
    for name in components:
        if any(f"{name}/{each}" in present for each in lookup.NAMES):
            importing.download(Path(snapshot.repository, snapshot.inside, name).as_posix(), snapshot.commit, None)
    return hub.fetch_more(snapshot, functools.partial(_side_files, components))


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


def _side_files(components: Collection[str], names: Collection[str], path_of: side_files.PathOf) -> list[str]:
    """Returns the files that may be copied, of the pipeline and of these components, apart from any weights."""
    inside = (name for each in components for name in side_files.allowed_inside(each, names, path_of))
    return sorted({*side_files.allowed(names, path_of), *inside})


class Pipeline:
    """The constructor makes every decision and writes nothing."""

    def __init__(self, folder: Path, options: Options) -> None:
        if options.is_single_file or options.adapter:
            asked = "an adapter" if options.adapter else "a single file"
            raise Error(f"{folder} is a whole pipeline. For {asked}, pass the folder of one model in it.")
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
        names = side_files.names_in(folder)
        self.files = self._files(libraries, names)
        self.left = self._left(libraries, names)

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

    def _files(self, components: Collection[str], names: list[str]) -> dict[str, str]:
        """For each that is copied, its name in the source. The converted components have no variant, nor may these."""
        folder, unconverted = self.folder, [name for name in components if name not in self.jobs]
        found = {name: name for name in _side_files(unconverted, names, folder.joinpath)}
        for name in self.copied:
            entry = lookup.entry_in(folder / name)
            shards = lookup.listed_in(entry) if entry.suffix == ".json" else []
            found |= {f"{name}/{each}": f"{name}/{each}" for each in shards}
            variant = folders.variant_of(entry.name)
            found[f"{name}/{entry.name.replace(f'.{variant}.', '.')}"] = f"{name}/{entry.name}"
        return found

    def _left(self, components: Collection[str], names: list[str]) -> dict[str, str]:
        """Returns why each other file stays behind, and warns of those that the pipeline may need."""
        others = [name for name in names if name.partition("/")[0] not in self.jobs]
        variants = {name for name in others if name.partition("/")[0] in components and _is_weights(name)}
        left = side_files.left_behind([name for name in others if name not in variants], set(self.files.values()))
        if weights := [name for name, reason in left.items() if reason in side_files.MAY_BE_NEEDED]:
            warn(
                f"{listed(weights)} in {self.folder} is not written: it is no part of the pipeline. Copy it if needed."
            )
        return left


def _is_weights(name: str) -> bool:
    return folders.WEIGHTS.fullmatch(name.partition("/")[2]) is not None


def _within(component: str, pattern: Pattern) -> functools.partial[bool]:
    return functools.partial(_matches, component, pattern)


def _matches(component: str, pattern: Pattern, name: str, module: nn.Module) -> bool:
    """A pattern goes by the name in the whole pipeline."""
    whole = f"{component}.{name}".rstrip(".")
    if isinstance(pattern, str):
        return any(fnmatchcase(each, pattern) for each in selection.lineage(whole))
    return pattern(whole, module)
