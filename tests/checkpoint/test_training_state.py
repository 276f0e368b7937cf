"""All that a run holds beside its model: several optimizers, wrapped and quantized ones, and an EMA's shards."""

import copy
import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpoint_checks import assert_identical, memory, snapshot, stepped
from ranks import mesh, values
from safetensors.torch import load_file
from support import data, error, llama, mlp
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim import SGD, AdamW, Optimizer

import fp8bridge
from fp8bridge.planning.state import State


class Lookahead(Optimizer):
    def __init__(self, inner):
        self.optimizer, self.param_groups, self.state, self.count = inner, inner.param_groups, {}, 0

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state.setdefault(parameter, parameter.detach().clone())
        self.optimizer.step()
        self.count += 1
        for parameter, slow in self.state.items() if self.count % 3 == 0 else ():
            parameter.detach().copy_(slow.lerp_(parameter.detach(), 0.5))

    def state_dict(self):
        return {"inner": self.optimizer.state_dict(), "count": self.count, "slow": list(self.state.values())}

    def load_state_dict(self, saved):
        self.optimizer.load_state_dict(saved["inner"])
        self.count, self.state = saved["count"], dict(zip(self.param_groups[0]["params"], saved["slow"], strict=True))


class ByParameter(Lookahead):
    def state_dict(self):
        return {"count": self.count, "slow": self.state}

    def load_state_dict(self, saved):
        self.count, self.state = saved["count"], saved["slow"]


class Sharpness(Optimizer):
    """As SAM does, it leaves the inner optimizer out of its own state_dict."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = AdamW(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += self.state[parameter].get("last", 0)
            self.state[parameter]["last"] = parameter.grad / 2
        self.base_optimizer.step()


def for_matrices_and_the_rest(model):
    first = getattr(torch.optim, "Muon", torch.optim.RMSprop)
    return first(each.weight for each in model[::2]), AdamW(each.bias for each in model[::2])


OPTIMIZERS = {
    "list": lambda model: list(for_matrices_and_the_rest(model)),
    "dict": lambda model: dict(zip(("muon", "adamw"), for_matrices_and_the_rest(model), strict=True)),
    "lookahead": lambda model: Lookahead(AdamW(model.parameters())),
    "by-parameter": lambda model: ByParameter(AdamW(model.parameters())),
    "sam": lambda model: Sharpness(model.parameters()),
}


def train(model, optimizer, steps, width=16):
    several = (
        optimizer.values() if isinstance(optimizer, dict) else optimizer if type(optimizer) is list else [optimizer]
    )
    for step in range(steps):
        model.zero_grad()
        model(data(8, width, seed=step)).square().mean().backward()
        for each in several:
            each.param_groups[0]["lr"] *= 0.9  # as a scheduler does, through the outermost
            each.step()


def resumes_on(kind, folder, saved_sharded, loaded_sharded):
    def start(seed, sharded):
        model = fp8bridge.prepare(mlp(16, 16, 16, seed=seed), mesh=mesh() if sharded else None)
        return model, OPTIMIZERS[kind](model)

    source, target = start(0, saved_sharded), start(1, loaded_sharded)
    train(*source, 2)
    fp8bridge.save(source[0], folder, optimizer=source[1])
    dist.barrier()
    fp8bridge.load(target[0], folder, optimizer=target[1])
    dist.barrier()
    for each in (source, target):
        train(*each, 2)
    got, want = snapshot(target[0]), snapshot(source[0])
    bound = 0 if saved_sharded == loaded_sharded else 1e-3 if kind in ("list", "dict") else 1e-6  # Muon works in bf16
    assert all(error(got[name], want[name]) <= bound for name in want)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_run_goes_on_as_if_it_had_not_stopped(two, kind, tmp_path):
    for sharded in ((False, False), (True, True), (True, False), (False, True)):
        two.run(resumes_on, kind, tmp_path, *sharded)


def test_other_optimizers_than_were_saved(tmp_path):
    from accelerate import Accelerator

    model, optimizer = stepped(fp8bridge.prepare(mlp(16, 16, 16)))
    fp8bridge.save(model, tmp_path, optimizer=Accelerator(cpu=True).prepare_optimizer(optimizer))
    with pytest.raises(fp8bridge.Error, match=r"has the optimizers 0: AdamW, not 0, 1\. Pass the same"):
        fp8bridge.load(model, tmp_path, optimizer=OPTIMIZERS["list"](model))
    with pytest.warns(UserWarning, match="none of the wrapper"):
        fp8bridge.load(model, tmp_path, optimizer=(wrapper := OPTIMIZERS["lookahead"](model)))
    assert_identical(snapshot(model, wrapper.optimizer), snapshot(model, optimizer))


def test_fp32_state_of_a_bf16_model_is_not_rounded(tmp_path):
    model, optimizer = stepped(fp8bridge.prepare(mlp(16, 16, dtype=torch.bfloat16)))
    optimizer.state[model[0].weight]["master"] = data(16, 16)
    fp8bridge.save(model, tmp_path, optimizer=optimizer)
    for dtype in (torch.bfloat16, torch.float16):
        other = fp8bridge.prepare(mlp(16, 16, dtype=dtype))
        fp8bridge.load(other, tmp_path, optimizer=(loaded := AdamW(other.parameters())))
        state = loaded.state[other[0].weight]
        assert torch.equal(state["master"], data(16, 16)) and state["exp_avg"].dtype == dtype


def moments(model, optimizer):
    """Each one's class on this rank, and its values on all."""
    found = {}
    for key in ("exp_avg", "exp_avg_sq"):
        state = optimizer.state[model[0].weight][key]
        local = state._local_tensor if isinstance(state, DTensor) else state
        parts = [floats := local if type(local) is torch.Tensor else local.dequantize()]
        if isinstance(state, DTensor):
            dist.all_gather_object(parts := [None] * dist.get_world_size(), floats)
        found[key] = type(local), torch.cat(parts)
    return found


@torch.compiler.set_stance("force_eager")
def with_quantized_state(name, rows, folder):
    import torchao.optim

    def start(seed, sharded):
        model = fp8bridge.prepare(mlp(128, rows, seed=seed), mesh=mesh() if sharded else None)
        train(model, optimizer := getattr(torchao.optim, name)(model.parameters()), 2, 128)
        return model, optimizer

    for saved_sharded, loaded_sharded in ((False, False), (True, True), (True, False), (False, True)):
        source, target = start(0, saved_sharded), start(1, loaded_sharded)
        classes = {key: cls for key, (cls, _) in moments(*target).items()}
        fp8bridge.save(source[0], folder, optimizer=source[1])
        dist.barrier()
        size = sum(each.stat().st_size for each in folder.glob("rank*"))
        fp8bridge.load(target[0], folder, optimizer=target[1])
        got, want = moments(*target), moments(*source)
        is_exact = rows == 128 or saved_sharded == loaded_sharded  # else some of it is quantized anew
        for key, cls in classes.items():
            assert got[key][0] is cls and error(got[key][1], want[key][1]) <= (0 if is_exact else 0.04)
        assert rows != 128 or size < 7 * 128 * 128, "a byte for each element of each moment"
        for each in (source, target):
            train(*each, 1, 128)
        distance = error(values(target[0][0].weight), values(source[0][0].weight))
        assert distance <= (0 if saved_sharded == loaded_sharded else 1e-3)
        dist.barrier()


@pytest.mark.parametrize("rows", [128, 129, 130], ids=["even", "one-rank-quantizes", "only-the-whole-is-quantized"])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamWFp8"])
def test_torchaos_quantized_optimizers(two, name, rows, tmp_path):
    two.run(with_quantized_state, name, rows, tmp_path)


def cannot_be_saved(folder):
    from torchao.optim import AdamW4bit

    def refuses(message, **options):
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.save(model, folder, **options)
        assert not list(folder.iterdir())

    model, rank = fp8bridge.prepare(mlp(128, 128), mesh=mesh()), dist.get_rank()
    with torch.compiler.set_stance("force_eager"):
        train(model, optimizer := AdamW4bit(model.parameters()), 1, 128)
    refuses("exp_avg is a OptimState4bit", optimizer=optimizer)
    for state in ({"own": torch.ones(3)} if rank else {}, {"part": torch.full((3,), rank)}):
        (optimizer := SGD(model.parameters())).state[model[0].weight] = state
        refuses("Rank 1 differs from the first in its optimizer state", optimizer=optimizer)
    refuses("differs from the first in its sharded tensors in extra", extra=[model[0].weight][:rank])
    refuses("sparse_coo", extra=torch.eye(2).to_sparse())
    uneven = DTensor.from_local(torch.ones(1 + 2 * rank), mesh(), [Shard(0)], shape=torch.Size([4]), stride=(1,))
    refuses("not plain chunks", extra=uneven)
    model, sharded = mlp(4, 4), model
    refuses("sharded over ranks that the model is not", extra=sharded[0].weight)


def test_what_cannot_be_saved_is_refused(two, tmp_path):
    two.run(cannot_be_saved, tmp_path)


def with_an_ema(folder, sizes, saving):
    model = fp8bridge.prepare(llama(num_key_value_heads=4), mesh=sizes and mesh(**sizes))
    parameters = dict(model.named_parameters())
    if saving:
        ema = {name: 2 * each.detach() for name, each in parameters.items()}
        queue = distribute_tensor(data(7, 3), mesh(**sizes), [Shard(0)])
        extra = {"by name": ema, "in order": list(ema.values()), "queue": queue, "rank": torch.tensor(dist.get_rank())}
        fp8bridge.save(model, folder, extra=extra | {"shared": data(256, 256)})
        weights = 4 * sum(each.numel() for each in parameters.values())
        held = sum(each.nbytes for file in folder.glob("rank*") for each in load_file(file).values())
        assert held == 3 * weights + 4 * (256 * 256 + 7 * 3) + 8 * 4, "what the ranks share is saved once"
        return
    extra = fp8bridge.load(model, folder)
    for (name, parameter), listed in zip(parameters.items(), extra["in order"], strict=True):
        for got in (extra["by name"][name], listed):
            assert getattr(got, "placements", None) == getattr(parameter, "placements", None), name
            assert torch.equal(values(got), 2 * values(parameter))
    assert torch.equal(values(extra["queue"]), data(7, 3)) and isinstance(extra["queue"], DTensor) == bool(sizes)
    assert torch.equal(extra["shared"], data(256, 256))
    assert extra["rank"] == (dist.get_rank() if sizes and dist.get_world_size() == 4 else 0)


@pytest.mark.expects_warning("saved an extra of its own")
def test_sharded_tensors_in_extra_reshard_like_weights(two, four, tmp_path):
    four.run(with_an_ema, tmp_path, {"dp_shard": 4}, True)
    four.run(with_an_ema, tmp_path, {"dp_shard": 2, "tp": 2}, False)
    four.run(with_an_ema, tmp_path, {"dp_replicate": 2, "dp_shard": 2}, False)
    two.run(with_an_ema, tmp_path, {"tp": 2}, False)
    with_an_ema(tmp_path, None, False)


def on_a_part_of_the_world(folder):
    """Two models side by side, each on its own two ranks. A pipeline's first stage has had equal weights on two."""
    pipeline = mesh(pp=2, dp_shard=2)
    fp8bridge.prepare(mlp(16, 16 + pipeline["pp"].get_local_rank()), mesh=pipeline)
    over = mesh(job=2, dp_shard=2)
    folder, sliced = folder / str(job := over["job"].get_local_rank()), over["dp_shard"]
    source, target = (fp8bridge.prepare(mlp(16, 16, seed=job + seed), mesh=sliced) for seed in (0, 5))
    assert State(source).stage is None
    for wait in (True, False):
        source[0].bias.detach().add_(1)
        future = fp8bridge.save(source, folder, extra=dist.get_rank(), wait=wait)
        assert wait or future.result() is None
        assert fp8bridge.load(target, folder) == dist.get_rank()
        assert_identical(snapshot(target), snapshot(source))
    assert json.loads((folder / "fp8bridge.json").read_text())["ranks"] == [2 * job, 2 * job + 1]


def test_a_mesh_that_is_not_the_world(four, tmp_path):
    four.run(on_a_part_of_the_world, tmp_path)


def test_a_copy_of_a_stage_is_still_that_stage(two, tmp_path):
    two.run(saves_a_copy_of_a_stage, tmp_path)


def saves_a_copy_of_a_stage(folder):
    model = fp8bridge.prepare(mlp(16, 16, seed=dist.get_rank()), mesh=mesh(pp=2))
    fp8bridge.save(copy.deepcopy(model), folder)
    assert "first_stage" in json.loads((folder / f"stage{dist.get_rank()}" / "fp8bridge.json").read_text())


def adds_no_copy(folder):
    model, optimizer = stepped(fp8bridge.prepare(mlp(*[1024] * 9), mesh=mesh()))
    extra = [data(1024, 1024) for _ in range(8)]
    fp8bridge.save(model, folder)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    fp8bridge.save(model, folder, optimizer=optimizer, extra=extra)
    assert memory("VmHWM") - before <= extra[0].nbytes


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's record of peak memory")
def test_saving_takes_no_more_memory_than_the_largest_tensor(two, tmp_path):
    two.run(adds_no_copy, tmp_path)
