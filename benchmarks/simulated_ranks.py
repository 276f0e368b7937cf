"""What a checkpoint costs one rank of many.

Two processes run the real `save` and `load`, as the coordinator and as one other rank, on torch's fake process group.
A pipe carries their messages. The coordinator gets the other's message once for each rank, and links to its file.
"""

import multiprocessing
import pickle
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from timing import added_resident_bytes

import fp8bridge
from fp8bridge.checkpoint import files

OTHER = 5


class Cost(NamedTuple):
    seconds: float
    added_bytes: int
    received_bytes: int
    opened: list[str]
    manifest_bytes: int
    is_restored: bool


def measure(count, depth, start_method="spawn"):
    """For the coordinator and the other rank, the costs of "save" and "load"."""
    context = multiprocessing.get_context(start_method)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        ends = zip((0, OTHER), context.Pipe(), strict=True)
        return [job.result() for job in [pool.submit(_run, *end, count, depth, Path(folder)) for end in ends]]


class _Messages:
    def __init__(self, pipe, count, folder):
        self.pipe, self.count, self.folder, self.received_bytes = pipe, count, folder, 0

    def receive(self):
        if not self.pipe.poll(300):
            raise TimeoutError("the other process has stopped")
        self.received_bytes += len(data := self.pipe.recv_bytes())
        return data

    def gather(self, value, parts, *_):
        if parts is None:
            self.pipe.send_bytes(pickle.dumps(value))
            return
        data = self.receive()
        self.received_bytes += len(data) * (self.count - 2)
        parts[:] = [value, *({rank: pickle.loads(data)[OTHER]} for rank in range(1, self.count))]
        written = parts[OTHER][OTHER][0]
        for file in self.folder.glob(f"rank{OTHER}-*") if isinstance(written, dict) else ():
            for rank in set(range(1, self.count)) - {OTHER}:
                file.with_name(file.name.replace(f"rank{OTHER}-", f"rank{rank}-")).hardlink_to(file)

    def broadcast(self, holder, *_):
        if dist.get_rank() == 0:
            self.pipe.send_bytes(pickle.dumps(holder))
        else:
            holder[:] = pickle.loads(self.receive())


def _sharded_llama(count, depth):
    """Narrow, since bookkeeping does not depend on the width. Every rank has a row of every tensor."""
    from torch.distributed.device_mesh import init_device_mesh
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), count)
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=depth, num_attention_heads=4))
    with mock.patch.object(dist, "broadcast_object_list"):  # a fake group would deliver uninitialised bytes
        fp8bridge.prepare(model, mesh=init_device_mesh("cpu", (count,))).to_empty(device="cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    for each in model.parameters():
        each.detach().to_local().normal_()
        moments = {key: each.detach().clone() for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[each] = moments | {"step": torch.tensor(1.0)}
    return model, optimizer


def _run(rank, pipe, count, depth, folder):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
    model, optimizer = _sharded_llama(count, depth)

    def shards():
        moments = (each["exp_avg"] for each in optimizer.state.values())
        return [each.detach().to_local() for each in (*model.parameters(), *moments)]

    costs, want = {}, [each.clone() for each in shards()]
    for work in (fp8bridge.save, fp8bridge.load):
        for each in shards() if work is fp8bridge.load else ():
            each.zero_()
        messages, start = _Messages(pipe, count, folder), time.process_time()
        with (
            mock.patch.multiple(dist, gather_object=messages.gather, broadcast_object_list=messages.broadcast),
            mock.patch.object(files, "safe_open", wraps=files.safe_open) as opening,
        ):
            added = added_resident_bytes(lambda work=work: work(model, folder, optimizer=optimizer))
        costs[work.__name__] = Cost(
            time.process_time() - start,
            added,
            messages.received_bytes,
            [call.args[0].name.partition("-")[0] for call in opening.call_args_list],
            (folder / "fp8bridge.json").stat().st_size,
            all(map(torch.equal, shards(), want)),
        )
    return costs
