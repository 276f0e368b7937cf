"""`save`: each rank writes its own shards to new files, and then one rank replaces the manifest."""

import contextlib
import hashlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from filelock import FileLock
from torch import Tensor, nn

from fp8bridge.checkpoint import manifest, optimizers, pieces, trees
from fp8bridge.errors import Error
from fp8bridge.formats import files
from fp8bridge.formats.state import State
from fp8bridge.kernels.formats import with_float_scales
from fp8bridge.parallel import collectives, dtensors
from fp8bridge.tensor.wrappers import is_fp8, unpack

_OURS = re.compile(r"rank\d+-\d+-[0-9a-f]{8}\.safetensors")


def save(model: nn.Module, path: str | os.PathLike[str], *, optimizer: Any = None, extra: object = None) -> None:
    """Writes a checkpoint that `load` reads on any mesh. Every rank of the model's mesh must call it.

    Until it has succeeded, an earlier checkpoint in the folder stays whole.

    Args:
        extra: numbers, strings, tensors, and lists and dicts of them: a step, a scheduler's state, a data position.
    """
    state = State(model)
    folder = state.folder(path)
    mesh, me = state.mesh, 0 if state.mesh is None else dist.get_rank()
    tensors, content, own_extra = collectives.together(mesh, lambda: _collect(state, optimizer, extra))
    tensors = {name: dtensors.settled(each) for name, each in tensors.items()}
    boxes = {name: tuple((span.start, len(span)) for span in dtensors.box(each)) for name, each in tensors.items()}
    offers = collectives.gather_objects(mesh, (str(folder), uuid.uuid4().hex[:8], boxes, own_extra))
    leader, (_, token, _, _) = next(iter(offers.items()))
    if len({offer[0] for offer in offers.values()}) > 1:
        raise Error("The ranks were given different paths. Give all of them the same folder.")
    writers = {(name, box): rank for rank, offer in reversed(offers.items()) for name, box in offer[2].items()}
    mine = {name: each for name, each in tensors.items() if writers[name, boxes[name]] == me}
    extras = [offer[3] for offer in offers.values()]
    content["ranks"] = list(offers) if mesh is not None or not dist.is_initialized() else [dist.get_rank()]
    content["extra"] = extras if any(each != extras[0] for each in extras) else extras[:1]

    with contextlib.ExitStack() as stack:
        collectives.together(mesh, lambda: _claim(folder, content, stack) if me == leader else None)
        writer = files.Writer(folder, lambda index: f"rank{me}-{index}-{token}.safetensors")
        written = collectives.gather_objects(mesh, collectives.together(mesh, lambda: _write(writer, mine)))
        collectives.together(mesh, lambda: _commit(folder, content, list(written.values())) if me == leader else None)


def _collect(state: State, optimizer: Any, extra: object) -> tuple[dict[str, Tensor], dict[str, Any], Any]:
    tensors = {name: each for name, each in state.tensors.items() if name not in state.ties}
    for name, each in tensors.items():
        local = dtensors.local_part(each)
        if local.is_meta:
            raise Error(f"{name} is on the meta device, so it has no values to save. Load the model's weights first.")
        is_matrix = is_fp8(local) and unpack(local).codes.shape == (*local.shape[:1], local.shape[1:].numel())
        if dtensors.is_interleaved(each) or not (is_matrix or type(local) in (Tensor, nn.Parameter)):
            raise Error(f"A checkpoint cannot hold {name}, a {type(local).__name__}. Use the model's own format.")
    content = {
        "layers": state.layers(),
        "model": list(tensors),
        "ties": state.ties,
        "objects": {name: trees.encode(each, name, tensors) for name, each in state.objects.items()},
        "optimizer": None if optimizer is None else optimizers.describe(optimizer, state, tensors),
    }
    # Ranks may differ here, in a data position or a random state. Named by its content, what they share is saved once.
    found: dict[str, Tensor] = {}
    text = json.dumps(trees.encode(extra, "extra", found)).encode()
    values = safetensors.torch.save(
        {key: each.cpu().clone(memory_format=torch.contiguous_format) for key, each in found.items()}
    )
    return tensors, content, trees.encode(extra, f"extra-{hashlib.sha256(text + values).hexdigest()[:12]}", tensors)


def _claim(folder: Path, content: dict[str, Any], stack: contextlib.ExitStack) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Ranks that share no mesh may each be saving their whole copy here.
        stack.enter_context(FileLock(folder / ".lock"))
    except OSError as error:
        raise Error(f"Cannot save to {folder}: {error}. Choose a folder that can be written to.") from error
    earlier = _earlier(folder) or {}
    if (
        earlier
        and set(earlier.get("ranks", ())).isdisjoint(content["ranks"])
        and earlier.get("model") != content["model"]
    ):
        raise Error(f"Other ranks have saved another model to {folder}. Give each part of a model a folder of its own.")
    _remove_unlisted(folder)  # what a save that was killed has left would take up the room
    stack.callback(_remove_unlisted, folder)


def _write(writer: files.Writer, tensors: dict[str, Tensor]) -> tuple[dict[str, pieces.Entry], dict[str, int]]:
    entries = {}
    for name, tensor in tensors.items():
        local, parts = dtensors.local_part(tensor), {}
        piece: dict[str, Any] = {"offset": [span.start for span in dtensors.box(tensor)], "shape": list(local.shape)}
        if is_fp8(local):
            codes, parts[name + pieces.SCALE], piece["block"] = with_float_scales(unpack(local))
            local = codes.reshape(local.shape)
        entries[name] = {"dtype": str(local.dtype).removeprefix("torch."), "shape": list(tensor.shape), "pieces": []}
        if local.numel():
            entries[name]["pieces"] = [piece | {"file": writer.add({name: local} | parts)}]
    writer.flush()
    return entries, writer.sizes


def _commit(folder: Path, content: dict[str, Any], written: list[Any]) -> None:
    tensors: dict[str, pieces.Entry] = {}
    for entries, _ in written:
        for name, entry in entries.items():
            tensors.setdefault(name, entry | {"pieces": []})["pieces"] += entry["pieces"]
    sizes = {name: size for _, own in written for name, size in own.items()}
    manifest.check_files(folder, sizes)
    try:
        manifest.write(folder, content | {"files": sizes, "tensors": tensors})
    except OSError as error:
        raise Error(f"Cannot write {folder / manifest.NAME}: {error}. Make room, or choose another folder.") from error


def _earlier(folder: Path) -> dict[str, Any] | None:
    """The manifest that is there. None if it cannot be read."""
    try:
        return files.read_json(folder / manifest.NAME) if (folder / manifest.NAME).exists() else {}
    except Error:
        return None


def _remove_unlisted(folder: Path) -> None:
    earlier = _earlier(folder)
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name) and earlier is not None and path.name not in earlier.get("files", ()):
            path.unlink()
