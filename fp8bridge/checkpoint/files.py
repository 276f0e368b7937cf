"""One rank's file: safetensors, with checksums and notes on its tensors in the header."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.io.files import as_bytes, dtype_name
from fp8bridge.io.files import write as write_safetensors
from fp8bridge.kernels.scaling import block_count

CHUNK_BYTES = 2**22  # have a checksum each, so that a rank that needs a few rows checks little more than those
_NOTES = "fp8bridge"
_DIGITS = 8  # of a checksum


def checksum(data: Any, start: int = 0) -> str:
    return f"{zlib.crc32(data, start):0{_DIGITS}x}"


def write(path: Path, tensors: dict[str, Tensor], notes: dict[str, Any]) -> dict[str, Any]:
    """Returns what the manifest says of the file."""
    checksums = {key: "0" * _DIGITS * block_count(each.nbytes, CHUNK_BYTES) for key, each in tensors.items()}

    def text() -> str:
        return json.dumps(notes | {"checksums": checksums}, separators=(",", ":"))

    def measure(key: str, data: memoryview) -> None:
        chunks = (data[offset : offset + CHUNK_BYTES] for offset in range(0, len(data), CHUNK_BYTES))
        checksums[key] = "".join(checksum(chunk, _start(tensors[key])) for chunk in chunks)

    size = write_safetensors(path, tensors, lambda: {_NOTES: text()}, measure)
    return {"size": size, "checksum": checksum(text().encode())}


def check_size(path: Path, size: int) -> None:
    if not path.is_file():
        raise Error(f"{path} is missing. Every rank must see the whole folder, on a shared file system.")
    if (found := path.stat().st_size) != size:
        raise Error(f"{path} is truncated or damaged: it has {found} bytes, not {size}. Copy it again.")


class File:
    """It stays mapped, so it can still be read after a later save has removed it."""

    def __init__(self, path: Path, size: int, checksum_of_notes: str | None) -> None:
        """A file of format 1 has no checksums."""
        self.path, self.checked = path, set[tuple[str, int]]()
        check_size(path, size)
        try:
            self.handle: Any = safe_open(path, "pt")
        except (OSError, RuntimeError, SafetensorError) as error:
            raise Error(f"{path} is damaged, or no safetensors file ({error}). Copy it again.") from error
        self.notes: dict[str, Any] = {}
        if checksum_of_notes is not None:
            text = (self.handle.metadata() or {}).get(_NOTES, "")
            if checksum(text.encode()) != checksum_of_notes:
                raise self.damaged("its header is not the one that the manifest lists")
            self.notes = json.loads(text)

    def damaged(self, cause: str) -> Error:
        return Error(f"{self.path} is damaged, or from another save: {cause}. Copy it again.")


def read(file: File, key: str, shape: Sequence[int] | None = None, part: Sequence[slice] = ()) -> Tensor:
    """A view of the mapped file, whose bytes have been checked."""
    try:
        whole: Tensor = file.handle.get_tensor(key)
    except (SafetensorError, RuntimeError, AttributeError) as error:
        raise file.damaged(f"it has no readable {key} ({error})") from error
    if shape is not None and whole.shape != tuple(shape):
        raise file.damaged(f"its {key} is {list(whole.shape)}, not {list(shape)}")
    view = whole[tuple(part)] if part else whole
    if file.notes and view.numel():
        first = view.storage_offset() - whole.storage_offset()
        last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        for chunk in range(first * whole.itemsize // CHUNK_BYTES, last * whole.itemsize // CHUNK_BYTES + 1):
            if (key, chunk) not in file.checked:
                found = checksum(as_bytes(whole)[chunk * CHUNK_BYTES : (chunk + 1) * CHUNK_BYTES], _start(whole))
                if not file.notes["checksums"].get(key, "").startswith(found, chunk * _DIGITS):
                    raise file.damaged(f"{key} fails its checksum")
                file.checked.add((key, chunk))
    return view


def _start(tensor: Tensor) -> int:
    """Makes a tensor's checksums cover its dtype and its shape too."""
    return zlib.crc32(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}".encode())
