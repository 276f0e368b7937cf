"""The one JSON file that says what a checkpoint holds. Replacing it is what makes a save happen."""

import json
import os
from pathlib import Path
from typing import Any

from fp8bridge.errors import Error
from fp8bridge.tested_versions import installed

NAME = "fp8bridge.json"
FORMAT = 1
_UPSTREAM = ("fp8bridge", "torch", "torchao", "nvidia-modelopt", "transformer-engine", "transformers")


def write(folder: Path, content: dict[str, Any]) -> None:
    draft = folder / f"{NAME}.tmp"
    versions = {name: version for name in _UPSTREAM if (version := installed(name))}
    draft.write_text(json.dumps({"format": FORMAT, "versions": versions} | content), encoding="utf-8")
    sync(draft)
    draft.replace(folder / NAME)
    sync(folder)


def read(folder: Path) -> dict[str, Any]:
    content = read_json(folder / NAME)
    if content["format"] > FORMAT:
        raise Error(f"{folder} has format {content['format']}, and this fp8bridge reads up to {FORMAT}. Upgrade it.")
    check_files(folder, content["files"])
    return content


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = {**json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise Error(f"{path} is truncated or damaged ({error}). Copy it again.") from error
    return content


def check_files(folder: Path, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if Path(name).name != name or not (folder / name).is_file():
            raise Error(f"{folder / name} is missing. Every rank must see the whole folder, on a shared file system.")
        if (found := (folder / name).stat().st_size) != size:
            raise Error(f"{folder / name} is truncated or damaged: it has {found} bytes, not {size}. Copy it again.")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
