"""Writing a job's tensors into a work folder, in shards that a rerun goes on from."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from fp8bridge.converter.job import ConvertJob
from fp8bridge.io import files, folders
from fp8bridge.versions import VERSION

SHARD_BYTES = 2**29
MARK = "fp8bridge_source"  # in each file's header: the digest of the source that it was converted from
_PROGRESS = "progress.json"


class Shards:
    def __init__(self, job: ConvertJob, folder: Path) -> None:
        self.job, self.folder = job, folder
        self.plan = self._digest_of_plan()
        header = {MARK: job.source.digest}
        self.writer = files.ShardWriter(lambda number: folder / f"{number:05}.safetensors", SHARD_BYTES, header.copy)

    def _digest_of_plan(self) -> str:
        job, writer = self.job, self.job.writer
        steps = [(step.group.names, step.group.keys[0], step.expert, step.size) for step in job.steps]
        recipes = {name: each.recipe for name, each in writer.weights.items()}
        dtypes = sorted({str(each.dtype) for each in job.state.tensors.values()})
        inputs = job.source.digest, job.tuning and job.tuning.digest
        plan = VERSION, inputs, type(writer.convention), steps, writer.served, recipes, dtypes
        return hashlib.sha256(repr(plan).encode()).hexdigest()

    def _resume(self) -> int:
        """The number of steps that an earlier run of the same conversion has written, if all its files are whole."""
        saved = files.read_json(path) if (path := self.folder / _PROGRESS).is_file() else {}
        present = {each.name: each.stat().st_size for each in self.folder.glob("*.safetensors")}
        if saved.get("plan") != self.plan or not saved["sizes"].items() <= present.items():
            return 0
        self.writer.sizes = {self.folder / name: size for name, size in saved["sizes"].items()}
        self.job.resume(saved["job"])
        return int(saved["done"])

    def write(self, advance: Callable[[int], None]) -> list[Path]:
        """`advance` is told of the bytes that are converted."""
        self.folder.mkdir(exist_ok=True)
        self._note_progress(done := self._resume())
        for path in set(self.folder.glob("*.safetensors")) - self.writer.sizes.keys():
            path.unlink()
        advance(sum(step.size for step in self.job.steps[:done]))
        for index, step in enumerate(self.job.steps[done:], done):
            if self.writer.make_room(step.size):
                self._note_progress(index)
            self.writer.add(self.job.run(step))
            advance(step.size)
        for tensors in self.job.writer.carried_tensors():
            self.writer.add(tensors)
        self.writer.flush()
        return list(self.writer.sizes)

    def _note_progress(self, done: int) -> None:
        sizes = {path.name: size for path, size in self.writer.sizes.items()}
        progress = {"plan": self.plan, "done": done, "sizes": sizes, "job": self.job.progress()}
        folders.write_text(draft := self.folder / f"{_PROGRESS}.new", json.dumps(progress))
        folders.commit(draft, self.folder / _PROGRESS)
