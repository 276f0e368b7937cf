"""Tensor parallelism on single layers, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import device, mesh, values
from sharded_checks import assert_same_step, both, refused, warns_once
from support import EVERY, STORED, data, error, forward_backward, held_bytes, label, llama, mlp
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8bridge

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's", "cut its blocks")

STYLES = {
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
}


def lopsided(inputs, outputs):
    """Shards of very different magnitudes, so that a scale taken from one shard alone shows."""
    model = mlp(inputs, outputs)
    model[0].weight.data *= torch.linspace(1, 3, inputs) * torch.linspace(1, 3, outputs)[:, None]
    return model.to(device()), data(2, 5, inputs) * torch.linspace(3, 1, inputs)


def layer_matches(options, sizes, style, shards):
    width = {"whole blocks": 128 * sizes["tp"], "cut blocks": 72 * sizes["tp"], "uneven": 259}[shards]
    model, x = lopsided(width, width)
    sharded, whole = both(model, options, mesh(**sizes), {"0": style})
    assert torch.equal(values(sharded[0].weight), values(whole[0].weight))
    assert_same_step(sharded, whole, x)


SHARDS = ("whole blocks", "cut blocks", "uneven")


@pytest.mark.parametrize("shards", SHARDS)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.parametrize(
    ("ranks", "sizes"),
    [
        pytest.param("two", {"tp": 2}, marks=pytest.mark.covers("TP")),
        pytest.param("three", {"tp": 3}),
        pytest.param("four", {"dp_shard": 2, "tp": 2}, marks=pytest.mark.covers("TP + FSDP2")),
    ],
)
@pytest.mark.pairwise(quick=8)
def test_one_layer_matches_one_process(request, options, ranks, sizes, style, shards):
    request.getfixturevalue(ranks).run(layer_matches, options, sizes, style, shards)


def by_hand(options, sizes):
    over = mesh(**sizes)

    def split(model, style):
        return parallelize_module(model, over["tp"], {"0": style()})

    def shard(model):
        return fully_shard(model, mesh=over["dp_shard"]) if "dp_shard" in sizes else model

    def prepare(model, **more):
        return fp8bridge.prepare(model, **options, **more)

    for style in STYLES.values():
        model, x = lopsided(144, 144)
        copies, whole = [copy.deepcopy(model) for _ in range(3)], prepare(model)
        assert_same_step(shard(split(prepare(copies[0]), style)), whole, x)
        assert_same_step(prepare(shard(split(copies[1], style))), whole, x)
        assert_same_step(prepare(prepare(split(copies[2], style), mesh=over), mesh=over), whole, x)


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.parametrize(("ranks", "sizes"), [("two", {"tp": 2}), ("four", {"dp_shard": 2, "tp": 2})])
@pytest.mark.pairwise(quick=3)
def test_sharding_by_hand_before_or_after(request, options, ranks, sizes):
    request.getfixturevalue(ranks).run(by_hand, options, sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("shards", SHARDS)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("options", EVERY, ids=label)
def test_one_layer_on_one_gpu(one_card, options, style, shards):
    one_card.run(layer_matches, options, {"tp": one_card.size}, style, shards)


@pytest.mark.gpu
@pytest.mark.parametrize("options", EVERY, ids=label)
def test_sharding_by_hand_on_one_gpu(one_card, options):
    one_card.run(by_hand, options, {"tp": one_card.size})


def stays_fp8(options):
    plan = {"0": "colwise", "2": "rowwise"}
    model = fp8bridge.prepare(mlp(256, 512, 256), mesh=mesh(dp_shard=2, tp=2), tp_plan=plan, **options)
    assert all(1 <= held_bytes(model[index].weight) / (256 * 512 / 4) <= 1.1 for index in (0, 2))
    assert fp8bridge.report(model).layers[1].placement == "Shard(dim=0) over 2, Shard(dim=1) over 2"


@pytest.mark.parametrize("options", STORED, ids=label)
def test_a_rank_holds_its_share_of_a_stored_weight(four, options):
    four.run(stays_fp8, options)


def sequence_parallel(options):
    """A norm and a linear pair whose input and output are split along the tokens."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 48), nn.Linear(48, 32))
    model[0].bias.requires_grad_(False)
    plan = {
        "0": "sequence_parallel",
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
    }
    sharded, whole = both(model, options, mesh(tp=2), plan)
    assert not sharded[0].bias.requires_grad
    x = data(2, 6, 32)
    got, want = sharded(x.chunk(2, 1)[dist.get_rank()]), whole(x)
    assert error(got, want.chunk(2, 1)[dist.get_rank()]) < 1e-5
    got.backward(x.chunk(2, 1)[dist.get_rank()])
    want.backward(x)
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert theirs.grad is None or error(values(ours.grad), theirs.grad) < 1e-5


def in_mixed_precision(options):
    model, x = lopsided(144, 144)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    sharded, whole = both(model, options, mesh(dp_shard=2, tp=2), {"0": "colwise_gather_output"}, mp_policy=policy)
    assert torch.equal(sharded(x.bfloat16()), whole.bfloat16()(x.bfloat16()))


def keeps_non_finite_values(options):
    sharded, _ = both(mlp(32, 32), options, mesh(tp=2), {"0": "rowwise_split_input"})
    x = data(4, 32)
    x[1, 30] = float("nan")
    assert not sharded(x)[1].isfinite().any()


@pytest.mark.parametrize("options", EVERY, ids=label)
def test_sequence_parallel_mixed_precision_and_nan(two, four, options):
    two.run(sequence_parallel, options)
    two.run(keeps_non_finite_values, options)
    four.run(in_mixed_precision, options)


def with_torchaos_styles():
    from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel

    plan = {"0": Float8ColwiseParallel(), "2": Float8RowwiseParallel()}
    sharded, whole = both(mlp(32, 64, 32), {"backend": "torchao"}, mesh(tp=2), plan)
    got, want = (forward_backward(model, data(16, 32)) for model in (sharded, whole))
    # Their hooks round the gradient before it reaches the bias.
    assert all(error(values(got[name]), want[name]) < 1e-5 for name in want if "bias" not in name)
    refused("Float8ColwiseParallel needs backend='torchao'", mlp(32, 64, 32), mesh(tp=2), tp_plan=plan)


def test_torchaos_own_styles(two):
    two.run(with_torchaos_styles)


def refusals():
    over, rank, pair = mesh(tp=2), dist.get_rank(), {"0": "colwise", "2": "rowwise"}
    refused("declares no plan.*tp_plan=.*end in .'0', '2'", mlp(16, 16, 16), over)
    refused("'nowhere'. matches no module", mlp(16, 16, 16), over, tp_plan={"nowhere": "colwise"})
    refused("style 'columns'.*colwise", mlp(16, 16, 16), over, tp_plan={"0": "columns"})
    refused("Two entries", mlp(16, 16, 16), over, tp_plan={"0": "colwise", "[0]": "rowwise"})
    refused("1 is a Tanh", mlp(16, 16, 16), over, tp_plan={"1": "colwise"})
    refused("width of 15, which does not divide by tp=2", mlp(16, 15, 16), over, tp_plan=pair)
    refused("dimension named 'tp'", mlp(16, 16, 16), mesh(), tp_plan=pair)
    refused("fsdp= has no effect", mlp(16, 16, 16), over, tp_plan=pair, fsdp={"reshard_after_forward": False})
    refused("ranks disagree", mlp(16, 16, 16), over, tp_plan=(pair, {"0": "colwise_rep"})[rank])
    refused("k_proj has 1 heads, which do not divide by tp=2", llama(num_key_value_heads=1), over)
    refused("share a weight", llama(), over, tp_plan={"lm_head": "colwise_gather_output"})
    refused("splits a plain nn.Linear", nn.Sequential(mlp(16, 16, 16)), over, tp_plan={"0": "colwise"})
    refused("is lazy", nn.Sequential(*mlp(16, 16, 16), nn.LazyBatchNorm1d()), over, tp_plan=pair)
    gated = nn.Sequential(nn.Linear(16, 16), nn.PReLU(), nn.Linear(16, 16))
    refused("1.weight lies beside.*'replicated_with_grad_allreduce'", gated, over, tp_plan=pair)
    exotic = llama()
    exotic._tp_plan = {"model.layers.*.mlp.up_proj": "packed_colwise"}
    refused("own plan for model.layers.0.mlp.up_proj has the style 'packed_colwise'", exotic, over)
    refused("must come before FSDP", fully_shard(mlp(16, 16, 16), mesh=mesh()), over, tp_plan=pair)
    split = fp8bridge.prepare(mlp(16, 16, 16), mesh=over, tp_plan=pair)
    refused("tp_plan would change 0", split, over, tp_plan={"0": "rowwise"})
    refused("not a dimension of the mesh that FSDP would use", split, mesh())
    with warns_once("shards of 0 cut its blocks"):
        fp8bridge.prepare(mlp(16, 16, 16), mesh=over, tp_plan=pair, recipe="blockwise")


def test_refusals_reach_every_rank_and_change_nothing(two):
    two.run(refusals)
