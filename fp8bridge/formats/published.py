"""The weight files of a published model, float or FP8, read a tensor at a time."""

import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8bridge.adapters import file_conventions
from fp8bridge.errors import Error
from fp8bridge.formats import conventions, files
from fp8bridge.formats.coded import Coded
from fp8bridge.kernels.formats import check_codes, has_nan_codes


class Published:
    """`tensors` are mapped from their files, and take up memory only where they are read."""

    def __init__(self, paths: Sequence[str | Path] = (), tensors: Mapping[str, Any] | None = None, where: Any = None):
        self.raw, self.reader = dict(tensors or {}), files.Reader()
        self.header: dict[str, str] = {}
        self.places: dict[str, Path] = {}
        for path in map(Path, paths):
            if path.suffix in (".bin", ".pt", ".pth", ".ckpt"):
                self.raw |= _unpickled(path)
            else:
                mapped, header = files.mapped(path)
                self.raw |= mapped
                self.header |= header
                self.places |= dict.fromkeys(mapped, path)
        self.folder = Path(paths[0]).parent if paths else None
        self.where = where or (paths[0] if len(paths) == 1 else self.folder)

    def decode(self, convention: conventions.Convention | None = None) -> "Published":
        """By default, with the convention that the config beside the files names."""
        self.convention = convention or conventions.of(self.config(), self.where)
        self.tensors, self.raw_keys = conventions.decode(self.raw, self.convention, self.header, self.where)
        return self

    @staticmethod
    def of_decoded(tensors: Mapping[str, Any], where: str) -> "Published":
        file = Published((), tensors, where)
        file.tensors, file.raw_keys = file.raw, {}
        return file

    def config(self) -> dict[str, Any] | None:
        if self.folder is None:
            return None
        main, sidecar = (self.folder / name for name in ("config.json", file_conventions.SIDECAR))
        config = files.read_json(main) if main.is_file() else {}
        found = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        return found or (files.read_json(sidecar) if sidecar.is_file() else None)

    def read(self, key: str) -> Tensor:
        """From a mapping that is soon dropped, so that the pages which have been read leave this process."""
        tensor, raw_key = self.tensors[key], self.raw_keys.get(key, key)
        if raw_key not in self.places:
            return tensor  # type: ignore[no-any-return]
        raw = self.reader.read(self.places[raw_key], raw_key)
        if isinstance(tensor, Coded):
            return Coded(raw.view(tensor.codes.dtype), tensor.scale, tensor.block, tensor.scaling)
        return raw

    def check_codes(self, index: int = 0, count: int = 1) -> None:
        """One of `count` ranks' share of them."""
        for key in [key for key, each in self.tensors.items() if isinstance(each, Coded)][index::count]:
            coded: Any = self.read(key)
            if not coded.is_meta and has_nan_codes(coded.codes):
                check_codes(coded.matrix(coded.dim() == 3), f"{key} in {self.where}")


def _unpickled(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise Error(f"{path} is damaged, or holds objects that could run code. Use a safetensors file.") from error
    except (OSError, RuntimeError, EOFError) as error:
        raise Error(f"{path} is missing or truncated ({error}). Copy or download it again.") from error
    content = content.get("state_dict", content) if isinstance(content, dict) else content
    if not isinstance(content, dict) or not all(isinstance(each, Tensor) for each in content.values()):
        raise Error(f"{path} holds no state dict. Pass a file with a tensor under each name.")
    return content
