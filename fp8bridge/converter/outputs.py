"""Where a job's shards end up: in a model's folder, or joined into a single file."""

import contextlib
from pathlib import Path

from fp8bridge.converter.job import ConvertJob
from fp8bridge.converter.options import FLOAT
from fp8bridge.converter.shards import MARK
from fp8bridge.errors import Error
from fp8bridge.formats.conventions import saved_tensors
from fp8bridge.formats.write import configs
from fp8bridge.io import folders, lookup, single_file
from fp8bridge.io.model_folder import ModelFolder

# Of a header's entries, those that describe the source's own bytes.
_OUTDATED = ("_quantization_metadata", "modelspec.hash_sha256", "tensor_names", saved_tensors.HEADER)


def check_is_free(target: Path, job: ConvertJob) -> None:
    """Only an earlier conversion of the same source is replaced."""
    if target.exists() and target.is_dir() == job.options.is_single_file:
        raise Error(f"{target} is a {'folder' if target.is_dir() else 'file'}. Remove it, or choose another target.")
    patterns = ("[!.]*.safetensors", "*model*.bin", lookup.PIPELINE_INDEX, folders.MANIFEST, f"*/{folders.MANIFEST}")
    found = [target] if target.is_file() else [path for pattern in patterns for path in target.glob(pattern)]
    weights = {path for path in found if path.name not in job.source.origin.files}
    for path in sorted(weights):
        if single_file.header_of(path).get(MARK) != job.source.digest:
            raise Error(f"{target} holds another model ({path.name}). Remove it, or choose another target.")


class Folder:
    """It claims the folder and checks its config, so that these fail before the long work."""

    def __init__(self, job: ConvertJob, folder: Path, stack: contextlib.ExitStack) -> None:
        source, self.job = job.source, job
        self.place = stack.enter_context(ModelFolder(folder))
        self.configs = {"config.json": {**source.origin.config}}
        if not source.is_diffusers:
            self.configs = configs.of(job.state, source.origin)
            self.configs["config.json"]["architectures"] = source.origin.config["architectures"]
        if job.options.format == FLOAT:
            self.configs["config.json"].pop("expert_dtype", None)
        self.configs |= source.other_configs
        self._write_configs()
        self.place.check_config()

    def _write_configs(self) -> None:
        self.configs["config.json"].pop("quantization_config", None)
        if (quantization := self.job.writer.config()) is not None:
            self.configs["config.json"]["quantization_config"] = quantization
        for name, content in self.configs.items():
            self.place.write_json(name, content)

    def publish(self, shards: list[Path]) -> None:
        stem = configs.weights_stem(self.job.source.model)
        if len(shards) == 1:
            shards[0].rename(self.place.draft / f"{stem}.safetensors")
        else:
            names = (f"{stem}-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards)))
            moved = [path.rename(self.place.draft / name) for path, name in zip(shards, names, strict=True)]
            self.place.write_index(f"{stem}.safetensors.index.json", moved)
        self._write_configs()
        self.place.publish()


def publish_file(job: ConvertJob, shards: list[Path], target: Path) -> None:
    header = job.source.file.header
    kept = {key: text for key, text in header.items() if key not in _OUTDATED and key not in job.source.file.tensors}
    single_file.publish(shards, target, kept | {MARK: job.source.digest})
