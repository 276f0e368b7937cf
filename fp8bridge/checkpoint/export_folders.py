"""The folder of an export, in which an earlier one stays whole until the new one is written."""

import contextlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from fp8bridge.checkpoint import files, manifest
from fp8bridge.errors import Error
from fp8bridge.tested_versions import installed

_INDEX = "model.safetensors.index.json"
_WEIGHT_FILE = re.compile(r"model(-\d+(-of-\d+)?)?\.safetensors")


def make_draft(folder: Path, stack: contextlib.ExitStack) -> Path:
    index = folder / _INDEX
    is_ours = index.is_file() and "fp8bridge" in manifest.read_json(index).get("metadata", {})
    if (
        not is_ours
        and (folder / "config.json").exists()
        and any(each.suffix in (".safetensors", ".bin") for each in folder.iterdir())
    ):
        raise Error(f"{folder} holds another model, which the export would replace. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder, prefix=".exporting-")))
        draft.chmod(folder.stat().st_mode)
    except OSError as error:
        raise Error(f"Cannot export to {folder}: {error}. Choose a folder that can be written to.") from error
    return draft


def publish(writer: files.Writer, places: dict[str, Any], configs: dict[str, Any], folder: Path) -> None:
    writer.flush()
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
        if _WEIGHT_FILE.fullmatch(path.name) and path.name not in final.values():
            path.unlink()  # of an earlier export
