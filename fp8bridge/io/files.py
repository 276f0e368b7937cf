"""Writing and reading safetensors files a tensor at a time."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp8bridge.errors import Error

FILE_BYTES = 2**30  # of an export's shard
_MAPPED_BYTES = 2**22


def as_bytes(tensor: Tensor) -> memoryview:
    """It copies only a tensor that is on another device, or not contiguous."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data


@functools.cache
def dtype_name(dtype: torch.dtype) -> str | None:
    """In safetensors' spelling. None if it has none."""
    try:
        data = safetensors.torch.save({"": torch.empty(1, dtype=dtype, device="cpu")})
    except (KeyError, SafetensorError):
        return None
    return str(safetensors.deserialize(data)[0][1]["dtype"])


def write(
    path: Path,
    tensors: dict[str, Tensor],
    metadata: Callable[[], dict[str, str]] = dict,
    on_bytes: Callable[[str, memoryview], None] = lambda key, data: None,
) -> int:
    """Writes a new safetensors file, and returns its size.

    safetensors' own writer takes all tensors at once in host memory, and if killed leaves a file of an unknown name.
    `metadata` is called before and after the tensors have passed `on_bytes`, and must give texts of the same lengths.
    """
    keys, places, size = sorted(tensors, key=lambda key: -tensors[key].itemsize), {}, 0  # so that each is aligned
    for key in keys:
        each = tensors[key]
        places[key] = {"dtype": dtype_name(each.dtype), "shape": each.shape, "data_offsets": [size, size + each.nbytes]}
        size += each.nbytes

    def header() -> bytes:
        body = json.dumps({"__metadata__": {"format": "pt"} | metadata()} | places, separators=(",", ":")).encode()
        body += b" " * (-len(body) % 8)
        return len(body).to_bytes(8, "little") + body

    try:
        with path.open("xb") as file:
            size += file.seek(len(header()))
            for key in keys:
                on_bytes(key, data := as_bytes(tensors[key]))
                file.write(data)
            file.seek(0)
            file.write(header())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise Error(f"Cannot write {path}: {error}. Make room, or choose another folder.") from error
    return size


class ShardWriter:
    """Spreads tensors over files of a limited size."""

    def __init__(self, new_path: Callable[[int], Path], limit: int, metadata: Callable[[], dict[str, str]] = dict):
        """`limit` is in bytes, and is also the most that waits in memory."""
        self.new_path, self.limit, self.metadata = new_path, limit, metadata
        self.waiting: dict[str, Tensor] = {}
        self.waiting_bytes = 0
        self.sizes: dict[Path, int] = {}  # of the files that are written

    def make_room(self, size: int) -> bool:
        """Whether a file had to be written for it."""
        if is_full := bool(self.waiting) and self.waiting_bytes + size > self.limit:
            self.flush()
        return is_full

    def add(self, tensors: dict[str, Tensor]) -> None:
        """These go into one file."""
        self.make_room(size := sum(each.nbytes for each in tensors.values()))
        self.waiting |= {key: each.cpu() for key, each in tensors.items()}
        self.waiting_bytes += size

    def flush(self) -> None:
        if self.waiting:
            path = self.new_path(len(self.sizes) + 1)
            self.sizes[path] = write(path, self.waiting, self.metadata)
            self.waiting, self.waiting_bytes = {}, 0


def mapped(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors, of which no byte has been read, and its metadata."""
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in list(file.keys())}, file.metadata() or {}
    except FileNotFoundError as error:
        raise Error(f"{path} is missing. Copy or download the folder again.") from error
    except (OSError, SafetensorError) as error:
        raise Error(f"{path} is truncated, or no safetensors file ({error}). Copy or download it again.") from error


class SafetensorsReader:
    """Opens a file anew after every few megabytes, so that little stays mapped, and yet not for each small tensor."""

    def __init__(self) -> None:
        self.open: dict[Path, Any] = {}
        self.mapped_bytes = 0

    def read(self, path: Path, key: str) -> Tensor:
        if path not in self.open:
            self.open[path] = safe_open(path, "pt")
        tensor: Tensor = self.open[path].get_tensor(key)
        self.mapped_bytes += tensor.nbytes
        if self.mapped_bytes >= _MAPPED_BYTES:
            self.open, self.mapped_bytes = {}, 0
        return tensor


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise Error(f"{path} is truncated or damaged ({error}). Copy it again.") from error
    return content
