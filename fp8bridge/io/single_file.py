"""Writing one safetensors file that need not fit in memory: as shards in a hidden folder, which are then joined."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from fp8bridge.errors import Error
from fp8bridge.io import files, folders

SUFFIX = ".safetensors"


def header_of(path: Path) -> dict[str, str]:
    """Returns a file's metadata, or nothing if it is no safetensors file."""
    try:
        return files.mapped(path)[1]
    except Error:
        return {}


@contextlib.contextmanager
def draft_folder(target: Path) -> Iterator[Path]:
    """Yields an empty folder beside the target, which no other writer has meanwhile, and removes it afterwards."""
    claim = folders.Claim(target.with_name(f".{target.name}.fp8bridge-draft"))
    try:
        shutil.rmtree(draft := claim.folder / "shards", ignore_errors=True)  # a killed writer's
        draft.mkdir()
        yield draft
    finally:
        shutil.rmtree(claim.folder, ignore_errors=True)
        claim.release()


def publish(shards: list[Path], target: Path, header: dict[str, str]) -> None:
    """Replaces the target in one step. The tensors are mapped from the shards, and so take no memory."""
    tensors = {key: each for path in shards for key, each in files.mapped(path)[0].items()}
    files.write(draft := shards[0].with_name("joined.safetensors"), tensors, header.copy)
    folders.commit(draft, target)
