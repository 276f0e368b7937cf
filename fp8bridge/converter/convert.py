"""`convert`: every check first, then the shards in a hidden folder, and at last the step that makes them load."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from fp8bridge.converter import outputs, pipeline, summary
from fp8bridge.converter.job import ConvertJob
from fp8bridge.converter.options import Options
from fp8bridge.converter.pipeline import Pipeline
from fp8bridge.converter.shards import Shards
from fp8bridge.converter.source import SourceModel
from fp8bridge.converter.summary import Summary
from fp8bridge.errors import Error
from fp8bridge.formats.read import importing
from fp8bridge.formats.source import carried_files
from fp8bridge.io import folders, hub, lookup, single_file
from fp8bridge.planning.selection import Patterns, as_list

WORK = ".fp8bridge-convert"


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    recipe: str | None = None,
    format: str | None = None,
    skip: Patterns = None,
    include: Patterns = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Summary:
    """Converts a model's files a tensor at a time, so that the model need not fit in memory. Call it in one process.

    It prints a summary, and returns that. If it is stopped, the same call goes on from the last whole shard.

    Args:
        source: a folder, a file or a name on the Hub: a transformers or diffusers model, or a pipeline.
        target: a folder, or a single file that ends in ".safetensors".
        recipe: by default "rowwise" from floats. FP8 keeps its codes, where the format can hold them.
        format: "compressed-tensors", "fp8", "diffusers", "comfyui" or "float". By default it fits the model.
        skip, include: as for `prepare`. In a pipeline, a layer's name starts with its component's.
        revision: for a name on the Hub: its branch, tag or commit.
        adapter: a LoRA adapter of PEFT's, as a folder or a name on the Hub, which is added to the weights.
    """
    place = folders.local_path(target)
    skip, include = (as_list(each) or None for each in (skip, include))  # an iterator is read only once
    adapter = None if adapter is None else os.fspath(adapter)
    options = Options(recipe, format, skip, include, place.suffix == single_file.SUFFIX, adapter).checked()
    path = _found(source, revision)
    if place.exists() and place.samefile(path if path.is_dir() == place.is_dir() else path.parent):
        raise Error(f"{place} holds the source, which is never replaced. Choose another target.")
    if adapter is not None and place.exists() and os.path.exists(adapter) and place.samefile(adapter):
        raise Error(f"{place} holds the adapter, which a loader would add once more. Choose another target.")
    with torch.inference_mode(False), _explaining(place):
        if (path / lookup.PIPELINE_INDEX).is_file():
            result = _convert_pipeline(Pipeline(path, options), place)
        else:
            result = _convert_model(ConvertJob(SourceModel(path, options.is_single_file), options), place)
    print(result)
    return result


def _found(source: str | os.PathLike[str], revision: str | None) -> Path:
    if isinstance(source, str) and hub.is_name(source):
        snapshot = hub.download_pipeline(source, revision)
        if snapshot is not None:
            return pipeline.download(snapshot)
        path = importing.download(source, revision, None)
        return path if source.endswith(path.name) else path.parent
    if not (path := folders.local_path(source)).exists():
        raise Error(f"{path} does not exist. Pass a model's folder, its file, or its name on the Hub.")
    if revision is not None:
        raise Error(f"revision= is for a name on the Hub, and {path} is on this machine. Leave it unset.")
    return path


def _convert_model(job: ConvertJob, target: Path) -> Summary:
    is_file = job.options.is_single_file
    work = target.with_name(f".{target.name}{WORK}") if is_file else target / WORK
    outputs.check_is_free(target, job)
    side_files = [Path(job.source.origin.folder, name) for name in job.source.origin.files]
    shards = _planned({"": job}, work, job.size if is_file else _size_of(side_files))
    publish: Callable[[list[Path]], None]
    with _claimed(work), contextlib.ExitStack() as stack:
        if is_file:
            publish = functools.partial(outputs.publish_file, job, target=target)
        else:
            folder = outputs.Folder(job, target, stack)
            carried_files.add_to_export(folder.place, job.source.model, job.source.origin, None)
            publish = folder.publish
        (written,) = _write(shards).values()
        size = _size_of(written)
        publish(written)
    return summary.of(str(target), {"": job}, {}, {}, job.source.size, size)


def _convert_pipeline(source: Pipeline, target: Path) -> Summary:
    work = target / WORK
    moved = folders.journal_of(work)  # by a run that was killed at its very end
    if target.is_file() or any(each.name not in moved for each in target.glob("[!.]*")):
        raise Error(
            f"{target} holds another model or other files, and a pipeline needs an empty folder. Choose another."
        )
    copied = _size_of([source.folder / name for name in source.files.values()])
    shards = _planned(source.jobs, work, copied)
    with _claimed(work) as claim:
        (draft := work / "pipeline").mkdir(exist_ok=True)
        for name in sorted(moved, key=lambda name: name != lookup.PIPELINE_INDEX):
            with contextlib.suppress(FileNotFoundError):
                (target / name).rename(draft / name)
        shutil.rmtree(draft)
        with contextlib.ExitStack() as stack:
            places = {name: outputs.Folder(job, draft / name, stack) for name, job in source.jobs.items()}
            for each in places.values():
                carried_files.add_to_component(each.place, each.job.source.origin)
            written = _write(shards)
            size = sum(map(_size_of, written.values()))
            for name, original in source.files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                folders.sync(shutil.copyfile(source.folder / original, draft / name))
            for name, each in places.items():
                each.publish(written[name])
        claim.note(each.name for each in draft.iterdir())
        for entry in sorted(draft.iterdir(), key=lambda each: each.name == lookup.PIPELINE_INDEX):
            folders.commit(entry, target / entry.name)
    before = sum(job.source.size for job in source.jobs.values())
    return summary.of(str(target), source.jobs, source.copied, source.left, before + copied, size + copied)


def _planned(jobs: Mapping[str, ConvertJob], work: Path, other_bytes: int) -> dict[str, Shards]:
    """It checks the free space. What an earlier run has left is used, or else removed."""
    needed = other_bytes + sum(job.size for job in jobs.values()) - _size_of(list(work.glob("*/*.safetensors")))
    nearest = next(each for each in (work, *work.parents) if each.exists())
    if needed > (free := shutil.disk_usage(nearest).free):
        raise Error(
            f"The conversion needs {needed / 1e9:.3g} GB of space, and {nearest} has {free / 1e9:.3g} GB free. "
            "Make room, or choose another target."
        )
    return {name: Shards(job, work / f"shards-{name}") for name, job in jobs.items()}


def _write(shards: Mapping[str, Shards]) -> dict[str, list[Path]]:
    from rich import console, progress  # it is slow to import

    columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True)) as bars:
        sizes = {name: sum(step.size for step in each.job.steps) for name, each in shards.items()}
        tasks = {name: bars.add_task(f"Converting {name}", total=size) for name, size in sizes.items()}
        return {name: each.write(functools.partial(bars.advance, tasks[name])) for name, each in shards.items()}


@contextlib.contextmanager
def _claimed(work: Path) -> Iterator[folders.Claim]:
    """The folder is removed once all has gone well."""
    claim = folders.Claim(work)
    try:
        yield claim
        shutil.rmtree(work)
    finally:
        claim.release()


def _size_of(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


@contextlib.contextmanager
def _explaining(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"The conversion to {target} has stopped: {error}. Mend that, and run it again.") from error
