"""Backends whose imports need ranks of their own, under each way of sharding or wrapping."""

import torch
import torch.distributed as dist
from ranks import device, mesh
from sharded_checks import SUMS_GRADIENTS
from support import data, error, mlp
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

import fp8bridge

WAYS = ("one process", "DDP", "FSDP1", "FSDP2", "HSDP")


def trains_alike(options):
    """On four ranks with different data, one step of SGD moves the output as it does in one process."""

    def build(**more):
        return fp8bridge.prepare(mlp(32, 64, 32).to(device()), **options, **more)

    def change(model, seeds, rate):
        with torch.no_grad():
            before = model(data(16, 32, seed=9, device=device()))
        for seed in seeds:
            model(data(16, 32, seed=seed, device=device())).square().mean().backward()
        torch.optim.SGD([each for each in model.parameters() if each.requires_grad], rate).step()
        return model(data(16, 32, seed=9, device=device())) - before

    want, place = change(build(), range(4), 0.25), torch.empty(0, device=device()).device
    models = [
        DistributedDataParallel(build()),
        FullyShardedDataParallel(build(), device_id=place, use_orig_params=True),
    ]
    if not SUMS_GRADIENTS:
        models += [build(mesh=mesh(**sizes)) for sizes in ({"dp_shard": 4}, {"dp_replicate": 2, "dp_shard": 2})]
    assert want.any() and all(error(change(model, [dist.get_rank()], 1), want) < 1e-3 for model in models)
