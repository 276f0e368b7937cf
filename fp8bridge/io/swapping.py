"""Changing several files of a folder in one step: a copy is made of hard links, and the two trade places."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from fp8bridge.io.folders import sync

_HERE, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


def sibling_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.fp8bridge-swap")


def unswappable_reason(folder: Path) -> str | None:
    """It tries the swap on two empty folders."""
    if Path.cwd().is_relative_to(folder):
        return "it is the working directory"
    if os.path.ismount(folder):
        return "it is a mount point"
    trial = [sibling_of(folder) / name for name in ("a", "b")]
    try:
        for each in trial:
            each.mkdir(parents=True)
        _exchange(*trial)
    except OSError as error:
        return f"this file system cannot swap two folders ({error})"
    finally:
        clear_sibling(folder, ())
    return None


def link_sibling(folder: Path, left_out: Collection[str]) -> Path:
    def ignore(parent: str, names: list[str]) -> Collection[str]:
        return left_out if Path(parent) == folder else ()

    return shutil.copytree(folder, sibling_of(folder), symlinks=True, ignore=ignore, copy_function=os.link)


def swap(folder: Path) -> None:
    sync(sibling_of(folder))
    _exchange(sibling_of(folder), folder)
    sync(folder.parent)


def clear_sibling(folder: Path, ours: Collection[str]) -> None:
    """Removes only `ours`, and what the folder has too. A file that arrived just before the swap moves over."""
    sibling = sibling_of(folder)
    for parent, subfolders, names in os.walk(sibling, topdown=False):
        links = (name for name in subfolders if Path(parent, name).is_symlink())
        for path in (Path(parent, name) for name in (*names, *links)):
            twin = folder / path.relative_to(sibling)
            if (path.parent == sibling and path.name in ours) or _is_same(path, twin):
                path.unlink()
            elif not os.path.lexists(twin):
                twin.parent.mkdir(parents=True, exist_ok=True)
                path.rename(twin)
        with contextlib.suppress(OSError):
            os.rmdir(parent)


def _is_same(path: Path, twin: Path) -> bool:
    if path.is_symlink() and twin.is_symlink():
        return path.readlink() == twin.readlink()
    return os.path.lexists(twin) and os.path.samestat(path.lstat(), twin.lstat())


def _exchange(first: Path, second: Path) -> None:
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if os.name == "posix" else None
    if rename is None:
        raise OSError("it takes Linux")
    if rename(_HERE, os.fsencode(first), _HERE, os.fsencode(second), _EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
