"""`prepare(mesh=...)` on real ranks, against one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import mesh, values
from support import (
    EVERY,
    FP8_OUTPUT,
    STORED,
    TRAINED,
    data,
    error,
    forward_backward,
    held_bytes,
    label,
    llama,
    mlp,
    tokens,
)
from torch.distributed._composable.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fp8bridge

ONE_LAYER, WHOLE_MODEL = 1e-5, 1e-4


def both(model, options, over=None, **fsdp):
    sharded = fp8bridge.prepare(copy.deepcopy(model), mesh=over or mesh(), fsdp=fsdp, **options)
    return sharded, fp8bridge.prepare(model, **options)


def assert_same_step(sharded, whole, x, tolerance=ONE_LAYER):
    for _ in range(2):  # the second gather refills the first one's buffers
        got, want = forward_backward(sharded, x), forward_backward(whole, x)
        assert got.keys() == want.keys()
        assert all(error(values(got[name]), want[name]) <= tolerance for name in want)
    with torch.no_grad():
        assert error(sharded(x), want["output"]) <= tolerance


def layers_match(options):
    # Even shards, shards that cut a block, a short shard, a shard of one row, and an empty one.
    for rows in (512, 200, 259, 3, 1):
        sharded, whole = both(mlp(136, rows), options)
        assert torch.equal(values(sharded[0].weight), values(whole[0].weight))
        assert_same_step(sharded, whole, data(7, 136))


@pytest.mark.parametrize("options", EVERY, ids=label)
def test_one_layer_matches_one_process(two, options):
    two.run(layers_match, options)


@pytest.mark.parametrize("options", STORED[3:6], ids=label)
def test_one_layer_on_four_ranks(four, options):
    four.run(layers_match, options)


def llama_trains_alike(options, sizes):
    sharded, whole = both(llama(), options, mesh(**sizes))
    assert all(isinstance(module, FSDPModule) for module in (sharded, *sharded.model.layers))
    assert sharded.lm_head.weight is sharded.model.embed_tokens.weight
    batches = [tokens(2, 9, seed=rank) for rank in range(dist.get_world_size())]
    mine = batches[dist.get_rank()]
    sharded(mine, labels=mine).loss.backward()
    (sum(whole(batch, labels=batch).loss for batch in batches) / len(batches)).backward()
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        assert ours.grad is None or error(values(ours.grad), theirs.grad) < WHOLE_MODEL
    for model in (sharded, whole):
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert error(values(ours), values(theirs)) < WHOLE_MODEL


@pytest.mark.parametrize("options", [*TRAINED, STORED[0], STORED[4]], ids=label)
def test_a_llama_with_different_data_on_each_rank(two, options):
    two.run(llama_trains_alike, options, {})


@pytest.mark.parametrize("sizes", [{"dp_replicate": 2, "dp_shard": 2}, {"dp_shard": 2, "cp": 2, "tp": 1}], ids=str)
def test_meshes_of_several_dimensions(four, sizes):
    for options in (TRAINED[0], STORED[0]):
        four.run(llama_trains_alike, options, sizes)


def stays_fp8(options):
    model, sent = fp8bridge.prepare(mlp(256, 512, 256), mesh=mesh(), **options), []
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    gather = getattr(dist, name)

    def counting(output_tensor, input_tensor, **kwargs):
        sent.append(input_tensor.numel() * input_tensor.element_size())
        return gather(output_tensor, input_tensor, **kwargs)

    with mock.patch.object(dist, name, counting), torch.no_grad():
        model(data(3, 256))
    half = 256 * 512 / 2
    assert len(sent) == 2 and all(half < size < 1.05 * half for size in sent)
    assert half < held_bytes(model[0].weight) < 1.02 * half
    record = fp8bridge.report(model).layers[0]
    assert record.bytes == held_bytes(model[0].weight) and record.placement == "Shard(dim=0) over 2"


@pytest.mark.parametrize("options", STORED, ids=label)
def test_stored_weights_are_fp8_at_rest_and_on_the_wire(two, options):
    two.run(stays_fp8, options)


def variations(options):
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    assert_same_step(*both(Conv1D(136, 201), options), data(7, 201))
    assert_same_step(*both(mlp(40, 33), options, offload_policy=CPUOffloadPolicy(pin_memory=False)), data(7, 40))

    sharded, whole = both(mlp(40, 33), options, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    x = data(7, 40, dtype=torch.bfloat16)
    assert torch.equal(sharded(x), whole.bfloat16()(x))

    sharded, whole = both(mlp(40, 33), options)
    assert_same_step(sharded.bfloat16(), whole.bfloat16(), x)

    partly = mlp(32, 32, 32)
    fp8bridge.prepare(partly, mesh=mesh(), fsdp={"ignored_params": [partly[0].weight]}, **options)
    assert not isinstance(partly[0].weight, DTensor) and isinstance(partly[2].weight, DTensor)

    if options["mode"] == "inference":
        with pytest.raises(fp8bridge.Error, match="dtype after its first forward"):
            sharded.float()(x.float())

    tied = mlp(32, 32, 32)
    tied[2].weight = tied[0].weight
    assert_same_step(*both(tied, options), data(7, 32))


@pytest.mark.parametrize("options", [TRAINED[0], TRAINED[4], *STORED], ids=label)
def test_conv1d_offloading_mixed_precision_and_ties(two, options):
    two.run(variations, options)


def loads_new_values(options):
    sharded, _ = both(mlp(136, 201), options)
    source, x = mlp(136, 201, seed=1), data(7, 136)
    source[0].weight.data[150:] *= 50  # the shards then need different scales
    want = source(x)
    fp8 = fp8bridge.prepare(copy.deepcopy(source), mesh=mesh(), **options)
    sharded.load_state_dict(fully_shard(source, mesh=mesh()).state_dict())
    assert error(sharded(x), want) < FP8_OUTPUT
    sharded.load_state_dict(fp8.state_dict())
    assert torch.equal(sharded(x), fp8(x))


@pytest.mark.parametrize("options", STORED, ids=label)
def test_loading_into_shards(two, options):
    two.run(loads_new_values, options)


def in_either_order(options):
    whole, x = fp8bridge.prepare(mlp(32, 48, 16), **options), data(7, 32)
    later = fp8bridge.prepare(copy.deepcopy(whole), mesh=mesh())
    assert isinstance(later, FSDPModule)
    assert_same_step(fp8bridge.prepare(later, mesh=mesh(), **options), whole, x)

    left_to_caller = fp8bridge.prepare(mlp(32, 48, 16), mesh=mesh(), fsdp=False, **options)
    assert not isinstance(left_to_caller, FSDPModule)
    assert_same_step(fully_shard(left_to_caller, mesh=mesh()), whole, x)

    first = mlp(32, 48, 16)
    for module in (first[0], first):
        fully_shard(module, mesh=mesh())
    if options["mode"] == "train":
        assert isinstance(fp8bridge.prepare(first, **options)[0], FSDPModule)
        assert_same_step(first, whole, x)
    else:
        with pytest.raises(fp8bridge.Error, match="before fully_shard"):
            fp8bridge.prepare(first, **options)


@pytest.mark.parametrize("options", [TRAINED[0], TRAINED[3], STORED[0], STORED[4]], ids=label)
def test_sharding_before_or_after(two, options):
    two.run(in_either_order, options)


def refusals():
    def refused(message, model=None, over=None, **options):
        model = mlp(16, 16, 16) if model is None else model
        before = [(type(module), list(map(id, module.parameters()))) for module in model.modules()]
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.prepare(model, mesh=over or mesh(), **options)
        assert before == [(type(module), list(map(id, module.parameters()))) for module in model.modules()]

    rank = dist.get_rank()
    refused("'dp' is ambiguous.*'dp_shard'.*'dp_replicate'", over=mesh(dp=2))
    refused("Unknown mesh dimension 'data'.*'dp_shard'", over=mesh(data=2))
    refused("Tensor parallelism", over=mesh(tp=2))
    refused("no dimension that shards", over=mesh(dp_replicate=2))
    refused("needs mesh_dim_names", over=init_device_mesh("cpu", (1, 2)))
    refused("no option 'mixed'.*'mp_policy'", fsdp={"mixed": True})
    refused("must be a MixedPrecisionPolicy", fsdp={"mp_policy": torch.bfloat16})
    refused("True or False", mode="inference", fsdp={"reshard_after_forward": 2})
    refused("divisor of 2", fsdp={"reshard_after_forward": 3})
    refused("cannot split dimension 1", mlp(15, 16), fsdp={"shard_placement_fn": lambda p: Shard(p.dim() - 1)})
    refused("needs a model with a forward", torch.nn.ModuleList([torch.nn.Linear(8, 8)]))

    refused("ranks disagree.*rank 1 has .*rowwise", recipe=("tensorwise", "rowwise")[rank])
    refused("ranks disagree", skip=("0", "2")[rank])
    refused("ranks disagree", fsdp=({}, False)[rank])
    refused("Unknown mode 'x'", mode=("train", "x")[rank])
    spoiled = mlp(16, 16, 16)
    spoiled[2].weight.data[0, 0] = (0.0, float("nan"))[rank]
    refused("weight of 2 holds NaN", spoiled)

    sharded = fp8bridge.prepare(mlp(16, 16), mesh=init_device_mesh("cpu", (2,)))
    refused("sharded over .* already", sharded, mesh(dp_replicate=2, dp_shard=1))
    refused("options cannot change", sharded, fsdp={"reshard_after_forward": False})
    if rank == 0:  # with no mesh, no other rank has to take part
        assert fp8bridge.report(fp8bridge.prepare(mlp(16, 16))).converted == ["0"]


def test_refusals_reach_every_rank_and_change_nothing(two):
    two.run(refusals)


@pytest.fixture
def one_nccl_rank(tmp_path):
    dist.init_process_group("cuda:nccl,cpu:gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("options", EVERY, ids=label)
def test_on_one_gpu(one_nccl_rank, options):
    for fsdp in ({}, {"offload_policy": CPUOffloadPolicy()}):
        sharded, whole = both(mlp(128, 256, 128, dtype=torch.bfloat16).cuda(), options, one_nccl_rank, **fsdp)
        assert_same_step(sharded, whole, data(32, 128, dtype=torch.bfloat16, device="cuda"))
