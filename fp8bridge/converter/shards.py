"""Writing a job's tensors into a work folder, in shards that a rerun goes on from."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from fp8bridge.converter.job import Job
from fp8bridge.io import files, folders
from fp8bridge.versions import VERSION

SHARD_BYTES = 2**29  # which is also the most that waits in memory
MARK = "fp8bridge_source"  # in each file's header: the digest of the source that it was converted from
_PROGRESS = "progress.json"


class Shards:
    def __init__(self, job: Job, folder: Path) -> None:
        self.job, self.folder = job, folder
        self.plan = self._digest_of_plan()
        self.done, self.sizes = 0, dict[str, int]()  # the number of steps, and the files that hold them
        self.waiting: dict[str, Tensor] = {}

    def _digest_of_plan(self) -> str:
        job, writer = self.job, self.job.writer
        steps = [(step.group.names, step.group.keys[0], step.expert, step.size) for step in job.steps]
        recipes = {name: each.recipe for name, each in writer.weights.items()}
        dtypes = sorted({str(each.dtype) for each in job.state.tensors.values()})
        plan = VERSION, job.source.digest, type(writer.convention), steps, writer.served, recipes, dtypes
        return hashlib.sha256(repr(plan).encode()).hexdigest()

    def _find_finished(self) -> None:
        """Those of an earlier run of the same conversion, if all are whole."""
        saved = files.read_json(path) if (path := self.folder / _PROGRESS).is_file() else {}
        present = {each.name: each.stat().st_size for each in self.folder.glob("*.safetensors")}
        if saved.get("plan") == self.plan and saved["sizes"].items() <= present.items():
            self.done, self.sizes = saved["done"], saved["sizes"]
            self.job.resume(saved["job"])

    def write(self, advance: Callable[[int], None]) -> list[Path]:
        """`advance` is told of the bytes that are converted."""
        self.folder.mkdir(exist_ok=True)
        self._find_finished()
        self._note_progress()
        for path in self.folder.glob("*.safetensors"):
            if path.name not in self.sizes:
                path.unlink()
        steps = self.job.steps
        advance(sum(step.size for step in steps[: self.done]))
        waiting_bytes = 0
        for index in range(self.done, len(steps)):
            if self.waiting and waiting_bytes + steps[index].size > SHARD_BYTES:
                self._flush()
                self.done, waiting_bytes = index, 0
                self._note_progress()
            self._add(self.job.run(steps[index]))
            waiting_bytes += steps[index].size
            advance(steps[index].size)
        for tensors in self.job.writer.carried_tensors():
            size = sum(each.nbytes for each in tensors.values())
            if self.waiting and waiting_bytes + size > SHARD_BYTES:
                self._flush()
                waiting_bytes = 0
            self._add(tensors)
            waiting_bytes += size
        self._flush()
        return [self.folder / name for name in self.sizes]

    def _add(self, tensors: dict[str, Tensor]) -> None:
        self.waiting |= {key: each.cpu() for key, each in tensors.items()}

    def _flush(self) -> None:
        name = f"{len(self.sizes) + 1:05}.safetensors"
        self.sizes[name] = files.write(self.folder / name, self.waiting, lambda: {MARK: self.job.source.digest})
        self.waiting = {}

    def _note_progress(self) -> None:
        progress = {"plan": self.plan, "done": self.done, "sizes": self.sizes, "job": self.job.progress()}
        folders.write_text(draft := self.folder / f"{_PROGRESS}.new", json.dumps(progress))
        folders.commit(draft, self.folder / _PROGRESS)
