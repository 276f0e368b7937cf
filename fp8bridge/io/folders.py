"""The one way to replace the weights in a user's folder, for checkpoints, exports and `save_pretrained`.

A writer claims the folder, notes the files that it will make and outdate, writes them, and commits by one rename.
Then it removes what it has noted and is not in use. A folder holds a checkpoint or a model, never both.
"""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from filelock import FileLock

from fp8bridge.errors import Error

LOCK = ".lock"
JOURNAL = ".fp8bridge-journal"
MANIFEST = "fp8bridge.json"
WEIGHTS = re.compile(
    r"(model|(diffusion_)?pytorch_model)(\.(?P<variant>[\w-]+?))?(?P<shard>-\d+(-of-\d+)?)?"
    r"\.(safetensors|bin)(\.index(\.(?P<index_variant>[\w-]+))?\.json)?"
)
"""The names by which transformers and diffusers find a model's weights."""
_END = "/"  # of a name in the journal, so that a torn line lists nothing


def local_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, so that a save in the background does not follow a change of directory."""
    if not isinstance(path, (str, os.PathLike)):
        raise Error(f"The path must be a string or a Path, not {type(path).__name__}.")
    if re.match(r"[A-Za-z][\w+.-]+:/", text := os.fspath(path)):  # Path has made one slash of the two
        raise Error(f"{text} is a URL, and fp8bridge takes only local paths. Mount it, or use a folder and copy that.")
    return Path(path).expanduser().absolute()


def model_weights(folder: Path) -> list[str]:
    return sorted(each.name for each in folder.glob("*model*") if WEIGHTS.fullmatch(each.name))


def variant_of(name: str) -> str:
    match = WEIGHTS.fullmatch(name)
    return (match and (match["variant"] or match["index_variant"])) or ""


def checkpoint_in(folder: Path) -> str | None:
    """Its manifest, or that of its first pipeline stage."""
    return next((name for name in (MANIFEST, f"stage0/{MANIFEST}") if (folder / name).exists()), None)


class Claim:
    """A locked folder. Its journal lists each file before it is made or outdated, and so outlives a killed writer."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.lock = folder, FileLock(folder / LOCK, thread_local=False)
        self.lock.acquire()

    def listed(self) -> set[str]:
        return journal_of(self.folder)

    def note(self, names: Iterable[str]) -> None:
        """These may be removed whenever they are not in use."""
        write_text(self.folder / JOURNAL, "".join(f"\n{name}{_END}" for name in names), "a")

    def tidy(self, in_use: Collection[str]) -> None:
        for name in self.listed().difference(in_use):
            (self.folder / name).unlink(missing_ok=True)
        (self.folder / JOURNAL).unlink(missing_ok=True)

    def release(self) -> None:
        self.lock.release()


def journal_of(folder: Path) -> set[str]:
    lines = (folder / JOURNAL).read_text(encoding="utf-8").splitlines() if (folder / JOURNAL).exists() else []
    names = (line.removesuffix(_END) for line in lines if line.endswith(_END))
    return {name for name in names if name == Path(name).name}


def write_text(path: Path, text: str, mode: str = "w") -> None:
    with path.open(mode, encoding="utf-8") as file:
        file.write(text)
    sync(path)


def commit(draft: Path, path: Path) -> None:
    """The one step that either happens or does not."""
    sync(draft.parent)  # or after a power cut, the new name could be there without the files that it lists
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
