"""A bf16 model with fp32 routers shards and trains, although FSDP2 takes one dtype in a unit."""

import pytest
import torch
import torch.distributed as dist
from ranks import mesh, values
from support import data, error
from torch import nn

import fp8bridge


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.router = nn.Linear(64, 64, dtype=torch.bfloat16), nn.Linear(64, 4, bias=False)
        self.temperature = nn.Parameter(torch.ones(1))

    def forward(self, x):
        weights = (x.float() @ self.router.weight.T * self.temperature).softmax(-1)  # it never calls the router
        return self.up(x) * weights[:, :1].to(x.dtype)


def build(seed=0, **options):
    torch.manual_seed(seed)
    return fp8bridge.prepare(nn.Sequential(Block(), Block()), **options)


def steps_as_one_process(mode, sizes, folder):
    model, whole = build(mode=mode, mesh=mesh(**sizes)), build(mode=mode)
    batches = [data(32, 64, seed=rank).bfloat16() for rank in range(2)]
    model(batches[dist.get_rank()]).float().square().sum().backward()
    (sum(whole(each).float().square().sum() for each in batches) / 2).backward()
    norms = [values(nn.utils.clip_grad_norm_(each.parameters(), 0.1)) for each in (model, whole)]
    assert error(*norms) < 0.02
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert ours.dtype == theirs.dtype and (theirs.grad is None or error(values(ours.grad), theirs.grad) < 0.02)
    (optimizer := torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.1)).step()
    fp8bridge.save(model, folder, optimizer=optimizer)
    for options in ({}, {"mesh": mesh(**sizes)}):
        fp8bridge.load(loaded := build(1, mode=mode, **options), folder)
        assert error(loaded(batches[0]), model(batches[0])) < 1e-5


@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.parametrize("sizes", [{"dp_shard": 2}, {"dp_replicate": 2, "dp_shard": 1}], ids=str)
def test_gradients_clipping_and_checkpoints(two, mode, sizes, tmp_path):
    two.run(steps_as_one_process, mode, sizes, tmp_path)
