"""The folder of an export, in which an earlier one stays whole until the new one is written."""

import contextlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from fp8bridge.errors import Error
from fp8bridge.formats import files
from fp8bridge.versions import installed

_INDEX = "model.safetensors.index.json"
_LOADED_AS_WEIGHTS = re.compile(r"model(-\d+(-of-\d+)?)?\.safetensors(\.index\.json)?")


def _our_files(folder: Path) -> set[str]:
    """What the index of an earlier export lists. No other file is ours to replace or remove."""
    index = files.read_json(folder / _INDEX) if (folder / _INDEX).is_file() else {}
    return {_INDEX, *index["weight_map"].values()} if "fp8bridge" in index.get("metadata", {}) else set()


def make_draft(folder: Path, stack: contextlib.ExitStack) -> Path:
    ours, present = _our_files(folder), sorted(each.name for each in folder.glob("*"))
    if not ours and "config.json" in present and any(name.endswith((".safetensors", ".bin")) for name in present):
        raise Error(f"{folder} holds another model, which the export would replace. Choose another folder.")
    if foreign := [name for name in present if _LOADED_AS_WEIGHTS.fullmatch(name) and name not in ours]:
        raise Error(
            f"{folder} holds {foreign[0]}, which no export wrote, and which loaders may read in place of this one. "
            "Move that file, or choose another folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder, prefix=".exporting-")))
        draft.chmod(folder.stat().st_mode)
    except OSError as error:
        raise Error(f"Cannot export to {folder}: {error}. Choose a folder that can be written to.") from error
    return draft


def publish(writer: files.Writer, places: dict[str, Any], configs: dict[str, Any], folder: Path) -> None:
    writer.flush()
    earlier = _our_files(folder)
    final = {name: name.replace(".", f"-of-{len(writer.sizes):05}.") for name in writer.sizes}
    index = {
        "metadata": {"total_size": writer.total_bytes, "fp8bridge": installed("fp8bridge") or ""},
        "weight_map": {key: final[file] for key, file in places.items()},
    }
    for name, content in (configs | {_INDEX: index}).items():
        (writer.folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
        final[name] = name
    (folder / _INDEX).unlink(missing_ok=True)  # it comes back last, so that a mix of two exports cannot be loaded
    for name, target in final.items():
        (writer.folder / name).replace(folder / target)
    for path in folder.iterdir():
        if path.name in earlier and path.name not in final.values():
            path.unlink()
