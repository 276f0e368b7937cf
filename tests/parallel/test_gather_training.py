"""In training, FSDP2 gathers FP8 bytes."""

import dataclasses
from unittest import mock

import pytest
import torch
from ranks import device, mesh, values
from sharded_checks import ONE_LAYER, AllReduces, assert_same_step, both, gathered_as, gathered_bytes
from support import MX_TRAINED, TRAINED, data, error, forward_backward, label, mlp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import fp8bridge
from fp8bridge.tensor import training_weight

GATHERED = [options for options in TRAINED if options not in MX_TRAINED]


def sends_bytes(options):
    model, _ = both(mlp(256, 512, 256), options)
    with gathered_bytes() as sent:
        forward_backward(model, data(3, 256, device=device()))
    in_bf16 = 2 * 256 * 512 / mesh().size()
    assert len(sent) == 4 * (mesh().size() > 1) and all(size <= 0.55 * in_bf16 for size in sent)


def scales_follow_a_fused_optimizer(options):
    sharded, whole = both(mlp(32, 200, 32, 32), options)
    optimizer, x = torch.optim.AdamW(sharded.parameters(), lr=0.5, fused=True), data(7, 32, device=device())
    for _ in range(3):
        with AllReduces() as reduces:
            out = sharded(x)
            out.square().mean().backward()
        assert reduces.count == (mesh().size() > 1 and options["recipe"] != "rowwise")  # a rank has whole rows
        assert error(out, whole(x)) <= ONE_LAYER
        optimizer.step()
        optimizer.zero_grad()
        for each, new in zip(whole.parameters(), sharded.parameters(), strict=True):
            each.data.copy_(values(new))
    x = data(7, 200, device=device())
    assert error(sharded[2](x), whole[2](x)) <= ONE_LAYER, "a call that bypasses the root's hooks"


CHECKS = pytest.mark.parametrize("check", [sends_bytes, scales_follow_a_fused_optimizer])


@CHECKS
@pytest.mark.parametrize("options", GATHERED, ids=label)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_on_two_ranks(two, check, options):
    two.run(check, options)


@CHECKS
@pytest.mark.gpu
@pytest.mark.parametrize("options", GATHERED, ids=label)
def test_on_one_gpu(one_card, check, options):
    one_card.run(check, options)


def rowwise_with_outliers():
    """The backward casts by column what was gathered by row. Only values too small for their row's scale differ."""
    model = mlp(512, 256)
    model[0].weight.data *= data(256, 1, seed=3).mul(2).exp() * data(512, seed=4).mul(2).exp()
    sharded, whole = both(model, {"recipe": "rowwise"})
    got, want = (forward_backward(each, data(16, 512)) for each in (sharded, whole))
    assert torch.equal(got["output"], want["output"]) and error(got["input"], want["input"]) < 1e-4


def test_rowwise_weights_that_span_many_magnitudes(two):
    two.run(rowwise_with_outliers)


class Masked(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.tril(), self.bias)


class ReadsFromAbove(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(32, 32))

    def forward(self, x):
        return self.inner(x) + x @ self.inner[0].weight


def floats_where_they_are_needed():
    torch.manual_seed(0)
    by_columns = {"shard_placement_fn": lambda each: Shard(each.dim() - 1)}
    for model, fsdp in (
        (Masked(32, 32), {}),
        (mlp(32, 32, 32), by_columns),
        (mlp(32, 32, 32), {"reshard_after_forward": 2}),
    ):
        sharded, whole = both(model, {}, **fsdp)
        assert gathered_as(sharded, data(7, 32)) == "float"
        assert_same_step(sharded, whole, data(7, 32))
    clamped = mlp(32, 32)
    clamped[0].register_forward_pre_hook(lambda layer, _: [layer.weight.data.clamp_(-0.02, 0.02), None][1])
    assert_same_step(*both(clamped, {}), data(7, 32))
    sharded, _ = both(mlp(32, 32), {})
    sharded.unshard()
    with pytest.raises(fp8bridge.Error, match=r"gathered in FP8.*FP8BRIDGE_DISABLE"):
        sharded[0].weight.data.zero_()
    assert_same_step(*both(ReadsFromAbove(), {}), data(7, 32), tolerance=0.05)  # it reads the rounded weight


def test_weights_that_cannot_travel_in_fp8_are_reported(four):
    four.run(floats_where_they_are_needed)


def sharded_by_hand():
    def prefetching(model):
        fully_shard(model, mesh=mesh()).set_modules_to_forward_prefetch([model[0]])
        return model

    for finish in (prefetching, lambda model: model, lambda model: fully_shard(nn.Sequential(model), mesh=mesh())):
        model, whole = (fp8bridge.prepare(mlp(32, 48, 32)) for _ in range(2))
        for layer in model[::2]:
            fully_shard(layer, mesh=mesh())
        model = finish(model)
        assert gathered_as(model, data(7, 32)) == "fp8"
        assert error(model(data(7, 32)), whole(data(7, 32))) <= ONE_LAYER


def test_prefetching_without_a_root_and_under_another_root(two):
    two.run(sharded_by_hand)


def on_torchaos_own_matmul():
    from torchao.float8 import Float8LinearConfig

    options = {"backend": "torchao", "recipe": Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)}
    sharded, whole = both(mlp(40, 33), options)
    assert gathered_as(sharded, data(7, 40)) == "fp8"
    assert_same_step(sharded, whole, data(7, 40))
    saved, (sharded, _) = [], both(mlp(64, 48), options)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        sharded(data(16, 64).requires_grad_())
    assert [type(each).__name__ for each in saved if each.numel() == 64 * 48] == ["GatheredWeight"], "FSDP frees it"
    for recipe, copies in (("tensorwise", 0), ("rowwise", 1)):  # the backward of rowwise scales the other axis
        config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
        sharded, whole = both(mlp(64, 48), {"backend": "torchao", "recipe": config})
        assert_same_step(sharded, whole, data(16, 64))
        with mock.patch.object(training_weight, "dequantized", wraps=training_weight.dequantized) as dequantized:
            forward_backward(sharded, data(16, 64))
        assert dequantized.call_count == copies


def test_a_gathered_weight_reaches_torchaos_kernel(two):
    two.run(on_torchaos_own_matmul)
