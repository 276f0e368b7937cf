"""`save(..., wait=False)`."""

import subprocess
import sys
import threading
from concurrent.futures import Future
from unittest import mock

import pytest
import torch.distributed as dist
from checkpoint_checks import assert_identical, snapshot, stepped
from ranks import mesh
from support import STORED, TRAINED, data, label, mlp

import fp8bridge
from fp8bridge.checkpoint import files


def trains_on(options, sizes, folder):
    def start(seed):
        return stepped(fp8bridge.prepare(mlp(32, 48, 32, seed=seed), mesh=sizes and mesh(**sizes), **options))

    (model, optimizer), write = start(0), files.write
    for _ in range(2):  # the second reuses the first one's connections
        want, extra, go = snapshot(model, optimizer), {"steps": [1], "random": data(3)}, threading.Event()
        with mock.patch.object(files, "write", lambda *args, go=go: (go.wait(), write(*args))[1]):
            future = fp8bridge.save(model, folder, optimizer=optimizer, extra=extra, wait=False)
            extra["steps"].append(2), extra["random"].zero_()
            for step in range(6):  # the ranks' writes end at different points among these collectives
                model(data(4, 32)).sum().backward()
                optimizer.step()
                if step == 0:
                    assert isinstance(future, Future) and not future.done() and not future.cancel()
                if step == 1 + (dist.get_rank() if sizes else 0):
                    go.set()
            other = start(1)
            loaded = fp8bridge.load(other[0], folder, optimizer=other[1])  # it waits for the save
        assert future.done() and future.result() is None
        assert loaded["steps"] == [1] and loaded["random"].equal(data(3))
        assert_identical(snapshot(*other), want)


@pytest.mark.parametrize("options", [TRAINED[0], STORED[3]], ids=label)
def test_it_holds_the_state_of_the_call_while_training_goes_on(four, options, tmp_path):
    trains_on(options, None, tmp_path / "one")
    four.run(trains_on, options, {"dp_shard": 4}, tmp_path / "fsdp")
    four.run(trains_on, options, {"pp": 2, "dp_shard": 2}, tmp_path / "pipeline")


def fails(folder):
    model, write = fp8bridge.prepare(mlp(16, 16), mesh=mesh()), files.write
    fp8bridge.save(model, folder, extra=1)
    with pytest.raises(fp8bridge.Error, match="cannot hold"):
        fp8bridge.save(model, folder, extra=object(), wait=False)
    with mock.patch.object(files, "write", side_effect=OSError("no room") if dist.get_rank() else write):
        assert "no room" in str(fp8bridge.save(model, folder, extra=2, wait=False).exception())
        future = fp8bridge.save(model, folder, extra=3, wait=False)
        if dist.get_rank() == 0:  # the other rank never asks
            with pytest.raises(fp8bridge.Error, match=r"On rank 1.*no room"):
                future.result()
        assert fp8bridge.load(model, folder) == 1
    with pytest.raises(fp8bridge.Error, match=r"last save with wait=False failed.*no room"):
        fp8bridge.save(model, folder, extra=4)
    fp8bridge.save(model, folder, extra=5, wait=False).result()
    assert fp8bridge.load(model, folder) == 5 and len(list(folder.glob("rank*"))) == 2


def test_an_error_reaches_the_future_or_else_the_next_save(two, tmp_path):
    two.run(fails, tmp_path)


SCRIPT = """
import sys, time, torch, fp8bridge
import torch.distributed as dist
from fp8bridge.checkpoint import files

folder, rank, write = sys.argv[1], int(sys.argv[2]), files.write
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(fp8bridge.prepare(torch.nn.Sequential(torch.nn.Linear(16, 16))))
files.write = lambda *args: (time.sleep(1), write(*args) if sys.argv[3] == "works" else 1 / 0)[1]
fp8bridge.save(model, f"{folder}/run", extra=7, wait=False)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("how", ["works", "fails"])
@pytest.mark.sweep
def test_a_script_that_ends_without_waiting(tmp_path, how):
    commands = ([sys.executable, "-c", SCRIPT, tmp_path, rank, how] for rank in "01")
    for process in [subprocess.Popen(each, stderr=subprocess.PIPE, text=True) for each in commands]:
        text = process.communicate(timeout=180)[1]
        assert process.returncode == (how == "fails"), text
        assert ("wait=False failed" in text and "ZeroDivisionError" in text) == (how == "fails")
    assert how == "fails" or fp8bridge.load(mlp(16, 16), tmp_path / "run") == 7
