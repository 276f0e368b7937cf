"""A group of real gloo ranks that many tests share, because starting one takes seconds."""

import datetime
import functools
import multiprocessing
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from fp8bridge.scaled.wrappers import is_fp8


@functools.cache
def mesh(**sizes):
    sizes = sizes or {"dp_shard": dist.get_world_size()}
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def values(parameter):
    whole = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
    return whole.dequantize() if is_fp8(whole) else whole


class Ranks:
    def __init__(self, size, folder):
        self.size, self.folder, self.workers, self.starts = size, folder, [], 0

    def run(self, function, *args):
        """Calls a module-level function on every rank, and fails if one of them fails or hangs."""
        if not self.workers:
            self._start()
        for _, pipe in self.workers:
            pipe.send((function, args))
        failures = [_outcome(pipe) for _, pipe in self.workers]
        if any(failures):
            self.stop()  # the ranks may be out of step
            pytest.fail("\n".join(f"rank {rank}: {text}" for rank, text in enumerate(failures) if text), pytrace=False)

    def stop(self):
        for process, _ in self.workers:
            process.kill()
        self.workers = []

    def _start(self):
        context, self.starts = multiprocessing.get_context("spawn"), self.starts + 1
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            store = f"file://{self.folder}/store{self.starts}"
            process = context.Process(target=_serve, args=(rank, self.size, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))


def _outcome(pipe):
    try:
        return pipe.recv() if pipe.poll(180) else "it hung"
    except (EOFError, ConnectionError):
        return "it crashed"


def _serve(rank, size, store, pipe):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), size, rank)
    while True:
        function, args = pipe.recv()
        try:
            function(*args)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
