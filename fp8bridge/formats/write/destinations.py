"""Where an export's tensors go: into a model's folder, or into a single file. One rank writes."""

import contextlib
from pathlib import Path
from typing import Any

from torch import Tensor

from fp8bridge.errors import Error
from fp8bridge.formats.source import carried_files
from fp8bridge.formats.write import configs
from fp8bridge.formats.write.writer import FileWriter
from fp8bridge.io import files, single_file
from fp8bridge.io.model_folder import ModelFolder
from fp8bridge.versions import VERSION

_MARK = "fp8bridge_export"  # in the header of a single file, which a later export may therefore replace


class Destination:
    shards: files.ShardWriter

    def open(self, stack: contextlib.ExitStack) -> None:
        """Claims the place until `stack` closes, or refuses it."""
        raise NotImplementedError

    def add(self, tensors: dict[str, Tensor]) -> None:
        self.shards.add(tensors)

    def publish(self) -> None:
        raise NotImplementedError


class FolderDestination(Destination):
    def __init__(self, folder: Path, plan: FileWriter, tokenizer: Any) -> None:
        self.plan, self.tokenizer, self.place = plan, tokenizer, ModelFolder(folder)
        self.configs, self.stem = configs.of(plan.state, plan.origin), configs.weights_stem(plan.state.model)

    def open(self, stack: contextlib.ExitStack) -> None:
        place = stack.enter_context(self.place)
        self._write_configs()
        place.check_config()
        carried_files.add_to_export(place, self.plan.state.model, self.plan.origin, self.tokenizer)
        self.shards = files.ShardWriter(
            lambda number: place.draft / f"{self.stem}-{number:05}-{place.token}.safetensors", files.FILE_BYTES
        )

    def publish(self) -> None:
        self.shards.flush()
        self._write_configs()
        self.place.write_index(f"{self.stem}.safetensors.index.json", self.shards.sizes)
        self.place.publish()

    def _write_configs(self) -> None:
        self.configs["config.json"]["quantization_config"] = self.plan.config()
        for name, content in self.configs.items():
            self.place.write_json(name, content)


class FileDestination(Destination):
    def __init__(self, file: Path) -> None:
        self.file = file

    def open(self, stack: contextlib.ExitStack) -> None:
        if self.file.exists() and _MARK not in single_file.header_of(self.file):
            raise Error(f"{self.file} exists, and is no export of fp8bridge's. Remove it, or choose another name.")
        draft = stack.enter_context(single_file.draft_folder(self.file))
        self.shards = files.ShardWriter(lambda number: draft / f"{number:05}.safetensors", files.FILE_BYTES)

    def publish(self) -> None:
        self.shards.flush()
        single_file.publish(list(self.shards.sizes), self.file, {_MARK: VERSION})
