"""One model's files, opened for `convert`, with the model built on the meta device."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from torch import nn

from fp8bridge import records, ties
from fp8bridge.converter import skeletons
from fp8bridge.errors import Error, warn
from fp8bridge.formats import weight_conversions
from fp8bridge.formats.file_tensor import FileFp8Tensor
from fp8bridge.formats.read import importing, model_files
from fp8bridge.formats.read.model_files import ModelFiles
from fp8bridge.formats.read.reader import FileReader
from fp8bridge.formats.source import accounting, origin
from fp8bridge.io import files, folders, lookup

_SAMPLES = 16  # pages of each file, in its digest


class SourceModel:
    """The constructor refuses files that do not fit their config. It reads hardly any values."""

    model: Any

    def __init__(self, path: Path, as_single_file: bool) -> None:
        """`as_single_file`: a file that is named by itself keeps its keys, whatever config lies beside it."""
        if path.is_dir() and folders.checkpoint_in(path):
            raise Error(f"{path} is a checkpoint, which has no config. Load it with fp8bridge.load, and export that.")
        self.file = file = ModelFiles(lookup.weight_files(path))
        folder = path if path.is_dir() else path.parent
        self.has_config = (folder / "config.json").is_file() and not (as_single_file and path.is_file())
        if path.is_dir() and (path / "adapter_config.json").is_file():
            raise Error(
                f"{path} holds an adapter, which transformers would apply. Pass the base as the source, "
                "and this folder as adapter=."
            )
        if self.has_config:
            self.model = skeletons.from_config(folder, file.decode().tensors)
            if hasattr(self.model, "_fix_state_dict_keys_on_load"):  # diffusers' outdated names
                self.model._fix_state_dict_keys_on_load(file.tensors)
        elif as_single_file:
            self.model = skeletons.from_keys(self._decoded_by_itself(folder).tensors)
        else:
            raise Error(f"{folder} has no config.json. Pass the model's folder, or a target that ends in .safetensors.")
        self.is_diffusers = hasattr(self.model, "register_to_config")
        self.reader = self.new_reader()
        self._check_fits()
        self._untie()
        self.origin = origin.described(self.reader) if self.has_config else origin.Origin()
        records.update(self.model, origin=self.origin)
        generation = folder / "generation_config.json"
        has_generation = self.has_config and generation.is_file()
        self.other_configs = {generation.name: files.read_json(generation)} if has_generation else {}

    def _decoded_by_itself(self, folder: Path) -> ModelFiles:
        file = self.file
        if model_files.config_in(folder)[0] or not any(map(model_files.TEXT_ENCODER.match, file.raw)):
            return file.decode()
        file.tensors = model_files.decoded_components(file.raw, str(file.where), file.header)
        return file

    def new_reader(self) -> FileReader:
        return FileReader(self.model, self.file, weight_conversions.loading_rules(self.model, self.file.tensors))

    def drop_static_scales(self) -> None:
        """Forgets the scales of inputs and of the KV cache, which were measured on the weights without an adapter."""
        file, cache = self.file, set(filter(model_files.ATTENTION_SCALE.search, self.origin.tensors))
        if not (cache or origin.input_scales_of(file.tensors)):
            return
        warn(
            f"{file.where} has static scales for inputs or the KV cache. They do not hold with the adapter, and are "
            "not written. For new ones, load the result, and pass calibration= to prepare, or kv_cache= to export."
        )
        for each in (each for each in file.tensors.values() if isinstance(each, FileFp8Tensor)):
            each.recipe = each.recipe._replace(input_scale=None)
        file.layout, self.reader = file.layout._replace(static_inputs={}), self.new_reader()
        self.origin = self.origin.without_static_scales()

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.file.paths)

    @functools.cached_property
    def digest(self) -> str:
        """It changes when one of the files does."""
        digest = hashlib.sha256()
        for path in self.file.paths:
            digest.update(repr((path.name, size := path.stat().st_size, path.stat().st_mtime_ns)).encode())
            with path.open("rb") as file:  # an archive may give all files one time
                for start in range(0, size, size // _SAMPLES + 1):
                    file.seek(start)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:16]

    def _check_fits(self) -> None:
        reader, own, where = self.reader, self.model.state_dict(keep_vars=True), self.file.where
        reader.check_experts()
        for name, each in reader.found.items():
            if name not in own or each.shape != own[name].shape:
                wanted = list(own[name].shape) if name in own else "nothing"
                raise Error(
                    f"{name} in {where} is {list(each.shape)}, and its config says {wanted}. Download it again."
                )
        present = {id(own[name]) for name in reader.found}
        missing = [name for name, each in own.items() if id(each) not in present]
        spare = [key for keys in reader.spare.values() for key in keys]
        accounting.check_missing(
            self.model, missing, spare, {"architectures": [type(self.model).__name__]}, True, where
        )

    def _untie(self) -> None:
        """Where the file has values of its own for a tied tensor, as transformers does."""
        reader, own = self.reader, self.model.state_dict(keep_vars=True)
        for first, *others in ties.by_identity((name, own[name]) for name in own if name in reader.found).values():
            for name in others:
                if not importing.are_equal(reader.read(name), reader.read(first)):
                    setattr(*reader.place(name), nn.Parameter(own[name].detach().clone()))
