"""A group of real gloo ranks that many tests share, because starting one takes seconds."""

import atexit
import datetime
import functools
import gc
import importlib
import multiprocessing
import os
import signal
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import rehearsal
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from fp8bridge import Fp8Warning
from fp8bridge.tensor.wrappers import is_fp8

# Ranks fork from a server that has done the slow imports once. It skips those that are not installed.
CONTEXT = multiprocessing.get_context("forkserver")
TORCH = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "torch.onnx", "torchao"]
INDUCTOR = ["torch._inductor.codegen.triton", "torch._inductor.compile_fx"]
MODELS = ["transformers.models.llama.modeling_llama", "transformers.trainer", "diffusers.models.attention"]
OTHERS = ["accelerate", "networkx", "onnx", "scipy.stats", "fp8bridge"]


def preload(*more):
    CONTEXT.set_forkserver_preload(["pytest", *TORCH, *INDUCTOR, *MODELS, *OTHERS, *more])


def collect_less():
    """Keeps Python's garbage collector from walking all that was imported, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def skip_timing_of_guards():
    """For each frame that it compiles, Dynamo spends 30 ms on flushing the processor's caches, to log a latency."""
    importlib.import_module("torch._dynamo.guards").profile_guard_manager = lambda *arguments: 0.0


def device():
    return os.environ.get("RANKS_DEVICE", "cpu")


@functools.cache
def mesh(**sizes):
    sizes = sizes or {"dp_shard": dist.get_world_size()}
    return init_device_mesh(device(), tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def values(parameter):
    whole = parameter
    if hasattr(parameter, "full_tensor"):  # an offloaded shard cannot go through NCCL
        kind = parameter.device_mesh.device_type
        whole = (parameter if parameter.device.type == kind else parameter.to(kind)).full_tensor().to(parameter.device)
    return whole.dequantize() if is_fp8(whole) else whole


def share_a_card():
    """gloo's coalesced collectives, which DTensor uses, read a GPU's addresses as the CPU's. So copy them over."""
    collectives = torch.ops._c10d_functional
    share_a_card.library = torch.library.Library("_c10d_functional", "IMPL")
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"):

        def through_the_cpu(tensor, *args, op=getattr(collectives, name)):  # noqa: B008
            return collectives.wait_tensor(op(tensor.cpu(), *args)).to(tensor.device)

        share_a_card.library.impl(name, through_the_cpu, "CUDA")


class Ranks:
    def __init__(self, size, folder, device="cpu", backend="gloo", setup=None):
        self.size, self.folder, self.setting, self.workers, self.starts = size, folder, (device, backend, setup), [], 0

    def run(self, function, *args):
        """Calls a module-level function on every rank, and fails if one of them fails or hangs."""
        if not self.workers:
            self._start()
        self._signal(signal.SIGCONT)
        for _, pipe in self.workers:
            pipe.send((function, args))
        failures, waiting = [None] * self.size, {pipe: rank for rank, (_, pipe) in enumerate(self.workers)}
        warned = {}
        while waiting and (ready := wait(list(waiting), 3 if any(failures) else 180)):
            for pipe in ready:
                failures[waiting.pop(pipe)], messages = _outcome(pipe)
                warned.update(dict.fromkeys(messages))
        for rank in waiting.values():
            failures[rank] = "it hung"
        if any(failures):
            self.stop()  # the ranks may be out of step
            pytest.fail("\n".join(f"rank {rank}: {text}" for rank, text in enumerate(failures) if text), pytrace=False)
        self._signal(signal.SIGSTOP)  # gloo has a thread for each group, which would wake 100 times a second
        for message in warned:  # here, where the test's own filters apply
            warnings.warn(message, Fp8Warning, stacklevel=2)

    def stop(self):
        for process, _ in self.workers:
            process.kill()
        self.workers = []

    def _signal(self, number):
        if not torch.cuda.is_available():  # NCCL would take a pause for a hang
            for process, _ in self.workers:
                os.kill(process.pid, number)

    def _start(self):
        self.starts += 1
        atexit.register(self.stop)  # multiprocessing would wait for ever for a rank that is paused
        # The server's imports may have touched CUDA, which a forked process then cannot use.
        forks = not (torch.cuda.is_available() or rehearsal.IS_ON)
        context = CONTEXT if forks else multiprocessing.get_context("spawn")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            store = f"file://{self.folder}/store{self.starts}"
            process = context.Process(target=_serve, args=(rank, self.size, store, theirs, *self.setting), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))


def _outcome(pipe):
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return "it crashed", []


def _serve(rank, size, store, pipe, device, backend, setup):
    os.environ.update(RANKS_DEVICE=device, RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["LOCAL_RANK"] = str(0 if device == "cuda" else rank)
    torch.set_num_threads(1)
    collect_less()
    skip_timing_of_guards()
    if hasattr(os, "SCHED_BATCH"):  # gloo's thread would preempt the one that holds its lock, and then spin on it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    warnings.simplefilter("ignore")
    if device == "sim":
        importlib.import_module("second_device")
        torch.accelerator.set_device_index(rank)
    dist.init_process_group(backend, store, datetime.timedelta(seconds=60), size, rank)
    if setup:
        setup()
    while True:
        function, args = pipe.recv()
        try:
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always", Fp8Warning)
                function(*args)
        except BaseException:
            pipe.send((traceback.format_exc(), []))
        else:
            pipe.send((None, [str(each.message) for each in seen if each.category is Fp8Warning]))
