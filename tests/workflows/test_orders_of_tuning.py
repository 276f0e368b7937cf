"""Training, merging, offloading, sharding and writing, in seeded random orders, beside a float twin.

The twin takes the same steps. It is given the model's FP8 values after each step that rounds, once those have been
checked. No step that works on it may be refused, and each folder that is written is read into a fresh model.
"""

import copy
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from accelerate import cpu_offload, disk_offload
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from ranks import mesh, values
from support import data, error, llama, tokens

import fp8bridge
from fp8bridge.layers import offloading
from fp8bridge.tensor.wrappers import is_fp8

CPU = torch.device("cpu")


def build(seed=0):
    return llama(seed, hidden_size=128, intermediate_size=128, num_hidden_layers=1).eval()


def with_adapter(model):
    torch.manual_seed(1)
    return inject_adapter_in_model(LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "down_proj"]), model)


def adapted_layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, LoraLayer)}


@torch.no_grad()
def output(model):
    return model(tokens(2, 5)).logits


class Run:
    """Each step returns False where a float model could not take it either."""

    def __init__(self, folder, ranks):
        self.folder, self.ranks = folder, ranks
        self.model, self.twin = build(), build()
        self.is_stored = self.is_offloaded = self.is_sharded = False
        self.base, self.writes = None, 0  # the base is that from before a merge

    @property
    def has_adapter(self):
        return bool(adapted_layers(self.twin))

    def weights(self):
        resting = offloading.values(self.model)
        places = {
            f"{path}.{name}": (module, name)
            for path, module in self.model.named_modules()
            for name in module._parameters
        }
        own = dict(self.model.named_parameters())
        return {name: resting.get(places[name], own[name]) for name, _ in self.twin.named_parameters()}

    def follow(self):
        for name, each in self.weights().items():
            self.twin.get_parameter(name).data.copy_(values(each))

    def assert_follows(self, before):
        """The FP8 weights have moved as the twin's have."""
        names = [name for name, each in self.twin.named_parameters() if not each.equal(before[name])]
        now = self.weights()
        got = torch.cat([(values(now[name]) - before[name]).flatten() for name in names])
        want = torch.cat([(self.twin.get_parameter(name) - before[name]).flatten() for name in names]).detach()
        assert float(got @ want / (want @ want)) == pytest.approx(1, abs=0.1)
        self.follow()

    def snapshot(self):
        return {name: each.detach().clone() for name, each in self.twin.named_parameters()}

    def prepare(self):
        fp8bridge.prepare(self.model, mode="inference")
        now = self.weights()
        assert all(error(values(now[name]), each) < 0.04 for name, each in self.twin.named_parameters() if each.any())
        assert sum(is_fp8(getattr(each, "_local_tensor", each)) for each in now.values()) == 7
        self.follow()
        self.is_stored, self.base = True, None

    def lora(self):
        if self.has_adapter or self.is_offloaded:
            return False
        for each in (self.model, self.twin):
            with_adapter(each)

    def train(self):
        """Each rank has a batch of its own, once the model is sharded."""
        if self.is_offloaded or any(each.merged for each in adapted_layers(self.twin).values()):
            return False
        every = range(self.ranks if self.is_sharded else 1)
        trained = [name for name, each in self.model.named_parameters() if each.requires_grad]
        for model, parts in ((self.model, [dist.get_rank() if self.is_sharded else 0]), (self.twin, every)):
            model.zero_grad()
            for ids in (tokens(2, 9, part) for part in parts):
                (model(ids, labels=ids).loss / len(parts)).backward()
            torch.optim.SGD([model.get_parameter(name) for name in trained], 1.0, foreach=False).step()

    def merge(self):
        layers = adapted_layers(self.twin).values()
        if (
            not self.is_stored
            or not layers
            or any(each.merged or not each.lora_B.default.weight.any() for each in layers)
        ):
            return False
        before = self.snapshot()
        for model in (self.model, self.twin):
            for each in adapted_layers(model).values():
                each.merge()
        self.assert_follows(before)
        self.base = before

    def unmerge(self):
        if self.base is None:
            return False
        for model in (self.model, self.twin):
            for each in adapted_layers(model).values():
                each.unmerge()
        now = self.weights()
        assert all(torch.equal(values(now[name]), each) for name, each in self.base.items() if "base_layer" in name)
        self.follow()
        self.base = None

    def unload(self):
        if self.base is None:
            return False
        for model in (self.model, self.twin):
            for name, each in adapted_layers(model).items():
                model.set_submodule(name, each.base_layer)
            del model.peft_config
            model.model.norm.requires_grad_()
        self.base = None

    def offload(self):
        if self.is_offloaded or self.is_sharded or self.ranks > 1:
            return False
        disk_offload(self.model, self.folder / "disk", CPU) if self.writes % 2 else cpu_offload(self.model, CPU)
        self.is_offloaded = True

    def shard(self):
        if self.ranks == 1 or self.is_sharded or not self.is_stored:
            return False
        fp8bridge.prepare(self.model, mesh=mesh())
        self.is_sharded = True

    def fresh(self):
        model = with_adapter(build(2)) if self.has_adapter else build(2)
        for each in adapted_layers(model).values() if self.base is not None else ():
            each.merge()  # a state dict does not say that
        return fp8bridge.prepare(model, mode="inference") if self.is_stored else model

    def written(self, write, name):
        """Writers of one kind share a folder, so each replaces the last one's weights."""
        own = "" if self.ranks == 1 or self.is_sharded else str(dist.get_rank())
        write(self.model, folder := self.folder / (name + own))
        fp8bridge.load(fresh := self.fresh(), folder)
        assert error(output(fresh), output(self.twin)) < 1e-5
        self.writes += 1
        self.wait()
        return folder

    def wait(self):
        if self.ranks > 1:
            dist.barrier()

    def save(self):
        self.written(fp8bridge.save, "checkpoint")

    def load(self):
        """Other values, and then its own again."""
        folder, other = self.written(fp8bridge.save, "checkpoint"), self.fresh()
        for seed, each in enumerate(each for each in other.parameters() if each.dim() == 1):
            each.data += data(*each.shape, seed=seed) * 0.1
        fp8bridge.save(other, place := self.folder / f"other{dist.get_rank() if self.ranks > 1 else 0}")
        self.wait()
        fp8bridge.load(self.model, self.folder / "other0" if self.is_sharded else place)
        assert error(output(self.model), output(other)) < 1e-5
        fp8bridge.load(self.model, folder)
        self.wait()

    def export(self):
        if self.has_adapter or not self.is_stored:
            return False
        self.written(fp8bridge.export, "model")

    def save_pretrained(self):
        if self.has_adapter or not self.is_stored or (self.ranks > 1 and not self.is_sharded):
            return False
        self.written(lambda model, folder: model.save_pretrained(folder, max_shard_size="100KB"), "model")

    def deepcopy(self):
        if self.is_sharded:
            return False
        self.model = copy.deepcopy(self.model)


STEPS = ["lora", "train", "train", "merge", "merge", "unmerge", "unload", "unload", "offload", "shard", "shard"]
STEPS += ["save", "load", "export", "export", "save_pretrained", "deepcopy", "prepare", "prepare"]


def run_orders(folder, seeds, ranks):
    warnings.simplefilter("ignore")
    taken = set()
    for seed in seeds:
        draw, run, order = random.Random(seed), Run(folder / str(seed), ranks), []
        while len(order) < 12:
            step = draw.choice(STEPS)
            try:
                if (step == "prepare" and run.is_stored) or getattr(run, step)() is False:
                    continue
                got = output(run.model)
                assert error(got, output(run.twin)) < 1e-4
            except Exception as failure:
                raise AssertionError(f"seed {seed}: {' '.join(order)}, then {step}") from failure
            order.append(step)
            taken.add((step, run.is_offloaded or run.is_sharded))
            if ranks > 1:
                dist.all_gather(both := [torch.empty_like(got) for _ in range(ranks)], got)
                assert torch.equal(*both), f"seed {seed}: the ranks differ after {' '.join(order)}"
    wanted = {"save", "load", "export"} | ({"merge", "unmerge", "save_pretrained"} if len(seeds) > 6 else set())
    assert {step for step, is_spread in taken if is_spread} >= wanted


SEEDS = [
    pytest.param(range(12, 24), marks=pytest.mark.sweep),
    pytest.param(range(60), marks=pytest.mark.exhaustive),
]


@pytest.mark.parametrize("seeds", [range(6), *SEEDS], ids=str)
def test_any_order_in_one_process(tmp_path, seeds):
    run_orders(tmp_path, seeds, 1)


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_any_order_on_two_ranks(two, tmp_path, seeds):
    two.run(run_orders, tmp_path, seeds, 2)
