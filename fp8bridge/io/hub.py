"""Models on the Hugging Face Hub, and in its cache, which has a folder for each commit."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from fp8bridge.errors import Error
from fp8bridge.io import lookup

Token = str | bool | None
_FILES = (".safetensors", ".bin", ".json")
_IN_CACHE = re.compile(r"(?P<cache>.*)/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(/(?P<inside>.*))?")


class Snapshot(NamedTuple):
    cache: str
    repository: str
    commit: str
    inside: str  # the path within the repository


def snapshot_of(path: Path) -> Snapshot | None:
    if not (match := _IN_CACHE.fullmatch(path.as_posix())):
        return None
    return Snapshot(match["cache"], match["name"].replace("--", "/"), match["commit"], match["inside"] or "")


def is_name(given: object) -> bool:
    """A name that starts with a folder on this machine is a path, so that a typing error downloads nothing."""
    return (
        isinstance(given, str)
        and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", given))
        and not os.path.exists(given.partition("/")[0])
    )


def cached_snapshots(name: str) -> list[Path]:
    """That of the main branch comes first."""
    if not (is_name(name) and find_spec("huggingface_hub")):
        return []
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    main = reference.read_text() if (reference := root / "refs" / "main").is_file() else None
    return sorted(root.glob("snapshots/*"), key=lambda each: (each.name != main, each.name))


def download(
    name: str, revision: str | None, token: Token, configs: Sequence[str], check: Callable[[Path], object]
) -> Path:
    """`name` is a repository, and maybe a folder or a file in it. Returns the weights' file or index, in the cache.

    All files are of one commit. `check` sees the folder with the `configs` in it, before any weights are fetched.
    """
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import EntryNotFoundError
    except ImportError as error:
        raise Error(f"{name} does not exist on this machine. To load from the Hub, install huggingface_hub.") from error
    repository, inside = "/".join(name.split("/")[:2]), Path(*name.split("/")[2:])
    is_file = inside.suffix in _FILES
    folder, wanted = (inside.parent, [inside.name]) if is_file else (inside, lookup.NAMES)

    def fetch(file: str) -> Path:
        nonlocal revision
        path = Path(hf_hub_download(repository, (folder / file).as_posix(), revision=revision, token=token))
        revision = snapshot.commit if (snapshot := snapshot_of(path)) else revision
        return path

    def fetch_if_there(file: str) -> Path | None:
        try:
            return fetch(file)
        except EntryNotFoundError:
            return None

    try:
        if found := list(filter(None, map(fetch_if_there, configs))):
            check(found[0].parent)
        first = next(filter(None, map(fetch_if_there, wanted)), None) or fetch(wanted[0])
        for file in lookup.listed_in(first) if first.suffix == ".json" else ():
            fetch(file)
    except (OSError, ValueError, EntryNotFoundError) as error:
        raise Error(
            f"{name} does not exist on this machine, and the Hub has no weights by that name: {error}"
        ) from error
    return first


def download_pipeline(name: str, revision: str | None) -> Snapshot | None:
    """Fetches only its index. None if `name` is no pipeline, which `download` may then explain."""
    if not find_spec("huggingface_hub") or name.endswith(_FILES):
        return None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import EntryNotFoundError

    repository, index = "/".join(name.split("/")[:2]), "/".join([*name.split("/")[2:], lookup.PIPELINE_INDEX])
    try:
        return snapshot_of(Path(hf_hub_download(repository, index, revision=revision)).parent)
    except (OSError, ValueError, EntryNotFoundError):
        return None


def fetch_more(
    snapshot: Snapshot, choose: Callable[[list[str], Callable[[str], Path]], Iterable[str]], token: Token = None
) -> Path:
    """Downloads more files of a cached folder, and returns that folder.

    `choose` picks them. It gets the folder's names, and a function that downloads a file that it needs to read.
    """
    from huggingface_hub import hf_hub_download, list_repo_files

    cache, repository, commit, inside = snapshot
    prefix = f"{inside}/" if inside else ""
    options = {"revision": commit, "token": token, "cache_dir": cache if os.path.isdir(cache) else None}

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(repository, prefix + name, **options))

    if is_offline():
        cached = Path(cache, f"models--{repository.replace('/', '--')}", "snapshots", commit)
        names = [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]
    else:
        names = list_repo_files(repository, revision=commit, token=token)
    names = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    for name in choose(names, fetch):
        fetch(name)
    return fetch(lookup.PIPELINE_INDEX if lookup.PIPELINE_INDEX in names else "config.json").parent


def is_offline() -> bool:
    if not find_spec("huggingface_hub"):
        return True
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)
