"""`prepare(mesh=...)` on real ranks, against one process."""

import contextlib
import copy
import io
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import mesh, values
from sharded_checks import assert_same_step, both, gathered_as, gathered_bytes, refused, warns_once
from support import (
    EVERY,
    MX_TRAINED,
    STORED,
    TRAINED,
    data,
    held_bytes,
    label,
    mlp,
)
from torch.distributed._composable.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fp8bridge
from fp8bridge._torch import fsdp as fsdp_records
from fp8bridge.tensor import padding

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")


def layers_match(options):
    # Even shards, shards that cut a block, a short shard, a shard of one row, and an empty one.
    for rows in (512, 200, 259, 3, 1):
        sharded, whole = both(mlp(136, rows), options)
        assert torch.equal(values(sharded[0].weight), values(whole[0].weight))
        assert_same_step(sharded, whole, data(7, 136))


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.covers("FSDP2")
@pytest.mark.pairwise(quick=8)
def test_one_layer_matches_one_process(two, options):
    two.run(layers_match, options)


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.parametrize("ranks", ["three", "four"])
@pytest.mark.pairwise(quick=0)
def test_one_layer_on_three_and_four_ranks(request, options, ranks):
    request.getfixturevalue(ranks).run(layers_match, options)


def stays_fp8(options):
    model = fp8bridge.prepare(mlp(256, 512, 256), mesh=mesh(), **options)
    with gathered_bytes() as sent, torch.no_grad():
        model(data(3, 256))
    half = 256 * 512 / 2
    assert len(sent) == 2 and all(half < size < 1.05 * half for size in sent)
    assert half < held_bytes(model[0].weight) <= (33 / 32 if options["recipe"] == "mxfp8" else 1.02) * half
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
    fp8 = fp8bridge.prepare(copy.deepcopy(source), mesh=mesh(), **options)
    sharded.load_state_dict(fully_shard(source, mesh=mesh()).state_dict())
    assert torch.equal(sharded(x), fp8(x))
    sharded, _ = both(mlp(136, 201), options)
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
    with torch.no_grad():
        first(x)  # leaves the root gathered, and FSDP's buffers in float
    assert isinstance(fp8bridge.prepare(first, **options)[0], FSDPModule)
    assert_same_step(first, whole, x)

    by_hand = fully_shard(fp8bridge.prepare(mlp(32, 48, 16), **options), mesh=mesh())
    assert_same_step(by_hand, whole, x)
    for model in (later, left_to_caller, first, by_hand):
        assert gathered_as(model, x) == ("float" if options in MX_TRAINED else "fp8")

    for rows in (259, 1):
        uneven = fp8bridge.prepare(fully_shard(mlp(136, rows), mesh=mesh()), **options)
        assert_same_step(uneven, fp8bridge.prepare(mlp(136, rows), **options), data(7, 136))


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.pairwise(quick=4)
def test_sharding_before_or_after(two, options):
    two.run(in_either_order, options)


def refusals():
    def refuses(message, model=None, over=None, **options):
        refused(message, mlp(16, 16, 16) if model is None else model, over or mesh(), **options)

    rank = dist.get_rank()
    refuses("'dp' is ambiguous.*'dp_shard'.*'dp_replicate'", over=mesh(dp=2))
    refuses("Unknown mesh dimension 'data'.*'dp_shard'", over=mesh(data=2))
    refuses("needs mesh_dim_names", over=init_device_mesh("cpu", (1, 2)))
    refuses("no option 'mixed'.*'mp_policy'", fsdp={"mixed": True})
    refuses("must be a MixedPrecisionPolicy", fsdp={"mp_policy": torch.bfloat16})
    refuses("True or False", mode="inference", fsdp={"reshard_after_forward": 2})
    refuses("divisor of 2", fsdp={"reshard_after_forward": 3})
    refuses("cannot split dimension 1", mlp(15, 16), fsdp={"shard_placement_fn": lambda p: Shard(p.dim() - 1)})
    with mock.patch.dict(os.environ, FP8BRIDGE_DISABLE="torch-fsdp-stored"):
        refuses("needs the patch torch-fsdp-stored", mode="inference")
    refuses("needs a model with a forward", torch.nn.ModuleList([torch.nn.Linear(8, 8)]))

    refuses("ranks disagree.*rank 1 has .*rowwise", recipe=("tensorwise", "rowwise")[rank])
    refuses("ranks disagree", skip=("0", "2")[rank])
    refuses("ranks disagree", fsdp=({}, False)[rank])
    refuses("Unknown mode 'x'", mode=("train", "x")[rank])
    spoiled = mlp(16, 16, 16)
    spoiled[2].weight.data[0, 0] = (0.0, float("nan"))[rank]
    refuses("weight of 2 holds NaN", spoiled)

    by_columns = fully_shard(mlp(16, 16), mesh=mesh(), shard_placement_fn=lambda p: Shard(p.dim() - 1))
    refuses("with a shard_placement_fn", by_columns, mode="inference")
    refuses("from outside the module", fully_shard(mlp(16, 16), mesh=mesh())[0], mode="inference")

    sharded = fp8bridge.prepare(mlp(16, 16), mesh=init_device_mesh("cpu", (2,)))
    refuses("sharded over .* already", sharded, mesh(dp_replicate=2, dp_shard=1))
    refuses("options cannot change", sharded, fsdp={"reshard_after_forward": False})
    if rank == 0:  # with no mesh, no other rank has to take part
        assert fp8bridge.report(fp8bridge.prepare(mlp(16, 16))).converted == ["0"]


def test_refusals_reach_every_rank_and_change_nothing(two):
    two.run(refusals)


def when_torch_moves_its_padding():
    """As if FSDP padded its shards in a function that the patch does not mark."""
    with mock.patch.object(padding, "by_fsdp", contextlib.nullcontext), pytest.raises(fp8bridge.Error, match="floats"):
        fp8bridge.prepare(mlp(16, 16), mesh=mesh(), mode="inference")
    fp8bridge.patches.disable(["torch-fsdp-stored"])
    with mock.patch.object(fsdp_records, "RECORD_MODULE", "torch.distributed.fsdp"):
        refused("cannot be made to shard FP8 weights", mlp(16, 16), mesh(), mode="inference")
    fp8bridge.patches.disable(["torch-fsdp-stored"])
    with mock.patch.dict(os.environ, FP8BRIDGE_DISABLE="torch-fsdp-stored"):
        model = fully_shard(fp8bridge.prepare(mlp(16, 16), mode="inference"), mesh=mesh())
    with warns_once("0 runs in float"):
        model(data(2, 16))
    assert fp8bridge.report(model).converted == []


@pytest.mark.expects_warning("does not fit the installed")
def test_floats_are_never_silent(two):
    two.run(when_torch_moves_its_padding)


def without_prepare_or_after_unpatch():
    torch.save(fp8bridge.prepare(mlp(256, 64), mode="inference"), file := io.BytesIO())
    fp8bridge.patches.disable(fp8bridge.patches.REGISTRY)
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    fp8bridge.patches._needs.clear()  # those of other tests' models
    fp8bridge.unpatch()
    assert gathered_as(fully_shard(model, mesh=mesh()), data(2, 256)) == "fp8"


def test_a_stored_weight_shards_in_fp8_wherever_it_came_from(two):
    two.run(without_prepare_or_after_unpatch)


def on_the_card(options):
    layers_match(options)
    for fsdp in ({}, {"offload_policy": CPUOffloadPolicy()}):
        model = mlp(128, 256, 128, dtype=torch.bfloat16)
        assert_same_step(*both(model, options, **fsdp), data(32, 128, dtype=torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("options", EVERY, ids=label)
def test_on_one_gpu(one_card, options):
    one_card.run(on_the_card, options)
