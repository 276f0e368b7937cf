"""Writing into a user's folder: one writer at a time, which removes only files that it has listed as its own."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from filelock import FileLock

from fp8bridge.errors import Error

LOCK = ".lock"
JOURNAL = ".fp8bridge-journal"
_END = "/"  # of a name in the journal, so that a torn line lists nothing


def local_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, so that a save in the background does not follow a change of directory."""
    if not isinstance(path, (str, os.PathLike)):
        raise Error(f"The path must be a string or a Path, not {type(path).__name__}.")
    if re.match(r"[A-Za-z][\w+.-]+:/", text := os.fspath(path)):  # Path has made one slash of the two
        raise Error(f"{text} is a URL, and fp8bridge takes only local paths. Mount it, or use a folder and copy that.")
    return Path(path).expanduser().absolute()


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
