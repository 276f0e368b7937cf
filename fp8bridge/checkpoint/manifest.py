"""The one JSON file that says what a checkpoint holds. Replacing it is what makes a save happen."""

import json
from pathlib import Path
from typing import Any

from fp8bridge import adapters
from fp8bridge.errors import Error
from fp8bridge.formats.files import read_json, sync
from fp8bridge.versions import installed

NAME = "fp8bridge.json"
FORMAT = 1
_UPSTREAM = ("fp8bridge", "torch", *adapters.DISTRIBUTIONS, "transformers")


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


def check_files(folder: Path, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if Path(name).name != name or not (folder / name).is_file():
            raise Error(f"{folder / name} is missing. Every rank must see the whole folder, on a shared file system.")
        if (found := (folder / name).stat().st_size) != size:
            raise Error(f"{folder / name} is truncated or damaged: it has {found} bytes, not {size}. Copy it again.")
