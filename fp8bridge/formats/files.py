"""Writing and reading safetensors files a tensor at a time."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fp8bridge.errors import Error

FILE_BYTES = 2**30  # which is also the most that waits in memory


class Writer:
    def __init__(self, folder: Path, name: Callable[[int], str]) -> None:
        self.folder, self.name = folder, name
        self.waiting: dict[str, Tensor] = {}
        self.waiting_bytes = self.total_bytes = 0
        self.sizes: dict[str, int] = {}

    def add(self, tensors: dict[str, Tensor]) -> str:
        """Returns the name of the one file that they go into."""
        size = sum(each.nbytes for each in tensors.values())
        if self.waiting_bytes + size > FILE_BYTES:
            self.flush()
        for key, each in tensors.items():
            self.waiting[key] = each.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        self.waiting_bytes += size
        self.total_bytes += size
        return self.name(len(self.sizes))

    def flush(self) -> None:
        if self.waiting:
            path = self.folder / self.name(len(self.sizes))
            try:
                save_file(self.waiting, path, {"format": "pt"})
                path.chmod(self.folder.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone
                sync(path)
            except (OSError, SafetensorError) as error:
                raise Error(f"Cannot write {path}: {error}. Make room, or choose another folder.") from error
            self.sizes[path.name], self.waiting, self.waiting_bytes = path.stat().st_size, {}, 0


def contents(path: Path) -> dict[str, tuple[str, list[int]]]:
    """The dtype, in safetensors' spelling, and the shape of each tensor."""
    try:
        with _open(path) as file:
            return {
                key: (file.get_slice(key).get_dtype(), file.get_slice(key).get_shape()) for key in list(file.keys())
            }
    except FileNotFoundError as error:
        raise Error(f"{path} is missing. Copy or download the folder again.") from error
    except (OSError, SafetensorError) as error:
        raise Error(f"{path} is truncated, or no safetensors file ({error}). Copy or download it again.") from error


def read(path: Path, key: str, part: Sequence[slice] = ()) -> Tensor:
    """The file is opened anew, so that no more of it stays mapped than this tensor."""
    with _open(path) as file:
        tensor: Tensor = file.get_tensor(key)[tuple(part)]
    return tensor


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = {**json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise Error(f"{path} is truncated or damaged ({error}). Copy it again.") from error
    return content


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _open(path: Path) -> Any:
    return safe_open(path, "pt")
