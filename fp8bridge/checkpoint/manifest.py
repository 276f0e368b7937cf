"""The one JSON file that says what a checkpoint holds. Replacing it is what makes a save happen.

In a pipeline each stage has a manifest, and the first stage's decides for all: once that has been replaced, the other
stages' drafts count as their manifests.
"""

import json
from pathlib import Path
from typing import Any

from fp8bridge import adapters
from fp8bridge.checkpoint import files
from fp8bridge.errors import Error
from fp8bridge.io import folders
from fp8bridge.io.files import read_json
from fp8bridge.versions import VERSION, installed

NAME = folders.MANIFEST
DRAFT = f"{NAME}.tmp"
FORMAT = 2
_UPSTREAM = ("torch", *adapters.DISTRIBUTIONS, "transformers")


def write_draft(folder: Path, content: dict[str, Any]) -> None:
    versions = {"fp8bridge": VERSION} | {name: version for name in _UPSTREAM if (version := installed(name))}
    content = {"format": FORMAT, "versions": versions} | content
    folders.write_text(folder / DRAFT, json.dumps(content | {"checksum": _checksum(content)}))
    folders.sync(folder)


def commit(folder: Path) -> None:
    folders.commit(folder / DRAFT, folder / NAME)


def path_in(folder: Path) -> Path:
    """The manifest that counts. It need not exist."""
    try:
        draft = read(folder / DRAFT)
        is_committed = read(folder / draft["first_stage"] / NAME)["token"] == draft["token"]
    except (Error, KeyError):
        is_committed = False
    return folder / (DRAFT if is_committed else NAME)


def read(path: Path) -> dict[str, Any]:
    try:
        content = read_json(path)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error}. If a save is replacing it, load again.") from error
    number = content.get("format")
    if isinstance(number, int) and number > FORMAT:
        raise Error(f"{path} has format {number}, and this fp8bridge reads up to {FORMAT}. Upgrade it.")
    if (number != 1 or "checksum" in content) and content.pop("checksum", None) != _checksum(content):
        raise Error(f"{path} is damaged, or has been edited: it fails its checksum. Copy it again.")
    return content


def file_name(rank: int, token: str) -> str:
    return f"rank{rank}-{token}.safetensors"


def stage_folder(path: Path, stage: int | None) -> Path:
    """Pipeline stages hold different layers, so each has a folder of its own."""
    return path if stage is None else path / f"stage{stage}"


def _checksum(content: dict[str, Any]) -> str:
    """Of the values, so that it survives a tool that indents the text or changes its line ends."""
    return files.checksum(json.dumps(content, sort_keys=True).encode())
