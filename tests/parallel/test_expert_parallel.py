"""Stacked experts under FSDP2, expert parallelism and tensor parallelism."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from checkpoint_checks import assert_identical, snapshot
from expert_checks import EXPERTS, moe
from ranks import mesh, values
from sharded_checks import (
    WHOLE_MODEL,
    assert_as_far_from_float,
    assert_llama_matches,
    gathered_bytes,
    llama_step,
    refused,
    replica,
)
from support import EVERY, MX_TRAINED, STORED, TRAINED, error, held_bytes, label, llama, tokens

import fp8bridge
from fp8bridge._torch import fsdp

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")

BOTH = [TRAINED[0], STORED[0]]


@pytest.fixture(scope="module", autouse=True)
def fresh_ranks_afterwards(two, four):
    """These tests open many gloo groups, whose idle threads would slow down all later ones."""
    yield
    two.stop()
    four.stop()


def under_fsdp(options, family, overrides):
    build, size = functools.partial(moe, family, **overrides), dist.get_world_size()
    model = fp8bridge.prepare(build(), mesh=mesh(), **options)
    assert_llama_matches(model, options, {"dp_shard": size}, build)
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    if options["mode"] == "inference":
        count, *sizes = experts.down_proj.shape
        assert held_bytes(experts.down_proj) < 1.1 * math.ceil(count / size) * math.prod(sizes)
    with gathered_bytes() as sent, torch.no_grad():
        model(tokens(1, 4))
    fsdp.reshard(model)
    floats = 4 * sum(len(each.chunk(size)[0].flatten()) for each in build().parameters())
    stacks = sum(each.chunk(size)[0].numel() for each in build().parameters() if each.dim() == 3)
    assert sum(sent) > stacks
    if options in MX_TRAINED:
        assert sum(sent) <= floats and {layer.gathered for layer in fp8bridge.report(model).layers} == {"float"}
        return
    assert sum(sent) < floats - 2.8 * stacks - 2.8 * 4 * 64 * 64 / size, "attention's and the experts' bytes are FP8"
    assert {layer.gathered for layer in fp8bridge.report(model).layers} == {"fp8"}


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.pairwise(quick=3)
def test_fsdp2(two, options, family):
    two.run(under_fsdp, options, family, {})


@pytest.mark.parametrize("options", [*BOTH, STORED[7]], ids=label)
@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.sweep
def test_fsdp2_with_more_ranks_than_experts_or_uneven_shards(four, options, count):
    four.run(under_fsdp, options, "qwen3_moe", {"num_experts": count})


def test_so_do_experts_that_multiply_by_bmm(two):
    for options in BOTH:
        two.run(under_fsdp, options, "llama4_text", {})


def lopsided(family):
    """With one expert for each token, and a router that always picks the first."""
    model = moe(family, num_experts_per_tok=1)
    model.model.layers[0].mlp.gate.weight.data.zero_()
    return model


def assert_matches(model, options, sizes, build):
    """An expert sees other ranks' tokens, which changes the scales of its input."""
    index, count = replica(sizes)

    def results(model, seeds):
        logits, plain, gradients = llama_step(model, seeds)
        return {"logits": logits[index % len(seeds)], "plain": plain[index % len(seeds)]} | gradients

    got, want = results(model, [index]), results(fp8bridge.prepare(build(), **options), range(count))
    fsdp.reshard(model)
    assert got.keys() == want.keys()
    if options["recipe"] == "weight_only":
        assert all(error(got[name], want[name]) < WHOLE_MODEL for name in want if want[name].norm() > 1e-6)
        return
    exact, stacks = results(build(), range(count)), [name for name in want if "experts" in name]
    for names in filter(None, (["logits"], ["plain"], stacks, want.keys() - {"logits", "plain"})):
        a, b, c = (torch.cat([each[name].flatten() for name in sorted(names)]) for each in (got, want, exact))
        assert_as_far_from_float(a, b, c)


def under_ep(options, sizes, family, builder=moe):
    build = functools.partial(builder, family)
    model = fp8bridge.prepare(build(), mesh=mesh(**sizes), **options)
    assert_matches(model, options, sizes, build)
    down = model.get_submodule(EXPERTS).down_proj
    assert down.to_local().numel() == down.numel() * sizes.get("dp_replicate", 1) // dist.get_world_size()
    trainable = [each for each in model.parameters() if each.grad is not None]
    norm = torch.cat([values(each.grad).flatten() for each in trainable]).double().norm()
    assert error(torch.nn.utils.clip_grad_norm_(trainable, 0.01, foreach=True), norm) < 1e-5
    assert torch.cat([values(each.grad).flatten() for each in trainable]).norm() == pytest.approx(0.01, rel=1e-3)
    before = [values(each).clone() for each in trainable]
    torch.optim.AdamW(trainable, **{"fused" if "tp" in sizes else "foreach": True}).step()
    assert not any(torch.equal(values(each), old) for each, old in zip(trainable, before, strict=True) if old.any())
    assert fp8bridge.report(fp8bridge.prepare(model, mesh=mesh(**sizes))).converted.count(EXPERTS) == 1


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.pairwise(quick=3)
def test_ep_alone(two, options, family):
    two.run(under_ep, options, {"ep": 2}, family)


@pytest.mark.parametrize("options", BOTH, ids=label)
@pytest.mark.sweep
def test_a_rank_that_gets_no_tokens(two, four, options):
    two.run(under_ep, options, {"ep": 2}, "qwen3_moe", lopsided)
    four.run(under_ep, options, {"dp_shard": 2, "ep": 2}, "qwen3_moe", lopsided)


@pytest.mark.parametrize("options", BOTH, ids=label)
@pytest.mark.parametrize(
    "sizes",
    [{"ep": 4}, {"dp_shard": 2, "ep": 2}, {"ep": 2, "tp": 2}, {"dp_replicate": 2, "ep": 2}, {"cp": 2, "ep": 2}],
    ids=str,
)
@pytest.mark.sweep
def test_ep_on_four_ranks(four, options, sizes):
    four.run(under_ep, options, sizes, "deepseek_v3")


def under_tp(options, sizes, family):
    build = functools.partial(moe, family)
    model = fp8bridge.prepare(build(), mesh=mesh(**sizes), **options)
    assert_matches(model, options, sizes, build)
    if family == "llama4_text":
        assert len(model.model.layers[0].feed_forward.experts.down_proj.to_local()) == 4 // dist.get_world_size()


@pytest.mark.parametrize("options", BOTH, ids=label)
@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text"])
@pytest.mark.sweep
def test_the_models_own_plan_for_tp(two, four, options, family):
    two.run(under_tp, options, {"tp": 2}, family)
    four.run(under_tp, options, {"dp_shard": 2, "tp": 2}, family)


def through_a_checkpoint(options, sizes, folder, saving):
    def start(seed, over):
        model = fp8bridge.prepare(moe("gpt_oss", seed), mesh=over and mesh(**over), **options)
        return model, torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)

    model, optimizer = start(int(not saving), sizes)
    if saving:
        model(tokens(2, 8), labels=tokens(2, 8)).loss.backward()
        optimizer.step()
        fp8bridge.save(model, folder / "run", optimizer=optimizer)
        torch.save(snapshot(model, optimizer), folder / f"{dist.get_rank()}.pt")
    else:
        fp8bridge.load(model, folder / "run", optimizer=optimizer)
        assert_identical(snapshot(model, optimizer), torch.load(folder / "0.pt"))


@pytest.mark.parametrize("options", [*BOTH, STORED[5]], ids=label)
@pytest.mark.sweep
def test_a_checkpoint_moves_between_ep_sizes(two, four, options, tmp_path):
    four.run(through_a_checkpoint, options, {"dp_shard": 2, "ep": 2}, tmp_path, True)
    four.run(through_a_checkpoint, options, {"ep": 4}, tmp_path, False)
    two.run(through_a_checkpoint, options, {"dp_shard": 2}, tmp_path, False)
    through_a_checkpoint(options, None, tmp_path, False)


def from_meta(options, folder):
    with torch.device("meta"):
        model = moe()
    fp8bridge.load(fp8bridge.prepare(model, mesh=mesh(ep=2), **options), folder)
    assert_matches(model, options, {"ep": 2}, moe)


def adopted(options, folder, sizes):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(ep_size=2, fsdp_size=sizes.get("dp_shard", 1), tp_size=sizes.get("tp", 1))
    model = fp8bridge.prepare(
        AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train(), **options
    )
    assert EXPERTS in fp8bridge.report(model).converted
    assert_matches(model, options, sizes, moe)


@pytest.mark.parametrize("options", BOTH, ids=label)
@pytest.mark.sweep
def test_from_a_folder_by_us_or_by_transformers(two, options, tmp_path):
    moe().save_pretrained(tmp_path)
    two.run(from_meta, options, tmp_path)
    for sizes in ({"dp_shard": 2}, {"tp": 2}):
        two.run(adopted, options, tmp_path, sizes)


def under_ddp_or_fsdp1(options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    for wrap in (
        torch.nn.parallel.DistributedDataParallel,
        functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True),
    ):
        model, whole, x = wrap(fp8bridge.prepare(moe(), **options)), fp8bridge.prepare(moe(), **options), tokens(2, 8)
        got, want = (each(x, labels=x) for each in (model, whole))
        for each in (got, want):
            each.loss.backward()
        squares = [
            sum(p.grad.square().sum() for p in each.parameters() if p.grad is not None) for each in (model, whole)
        ]
        if isinstance(model, FullyShardedDataParallel):
            dist.all_reduce(squares[0])
        assert error(got.logits, want.logits) < 1e-5 and error(*squares) < 1e-5
        assert any(name.endswith("experts") for name in fp8bridge.report(model).converted)


@pytest.mark.parametrize("options", BOTH, ids=label)
@pytest.mark.sweep
@pytest.mark.expects_warning("FSDP1 cannot shard")
def test_ddp_and_fsdp1(two, options):
    two.run(under_ddp_or_fsdp1, options)


def through_torchs_checkpoints(options, sizes, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

    whole = fp8bridge.prepare(moe("gpt_oss"), **options)
    source, *targets = (fp8bridge.prepare(moe("gpt_oss", seed), mesh=mesh(**sizes), **options) for seed in range(4))
    dcp.async_save(source.state_dict(), checkpoint_id=folder).result()
    dcp.load(targets[0].state_dict(), checkpoint_id=folder)
    how = StateDictOptions(full_state_dict=True)
    set_model_state_dict(targets[1], get_model_state_dict(source, options=how), options=how)
    set_model_state_dict(targets[2], moe("gpt_oss").state_dict(), options=how)
    for model in targets:
        assert_identical(snapshot(model), snapshot(whole))


@pytest.mark.parametrize("options", [STORED[1], STORED[4], STORED[5]], ids=label)
@pytest.mark.parametrize("sizes", [{"dp_shard": 2}, {"ep": 2}], ids=str)
@pytest.mark.sweep
def test_torchs_own_checkpoints(two, options, sizes, tmp_path):
    two.run(through_torchs_checkpoints, options, sizes, tmp_path)


def checkpointed_in_bf16(sizes):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def gradient(checkpoints):
        policy = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
        model = fp8bridge.prepare(moe(num_hidden_layers=2), mesh=mesh(**sizes), fsdp=policy)
        if checkpoints:
            model.gradient_checkpointing_enable()
        return llama_step(model, [replica(sizes)[0]])[2][f"{EXPERTS}.down_proj"]

    want = llama_step(moe(num_hidden_layers=2), range(4))[2][f"{EXPERTS}.down_proj"]
    assert torch.equal(gradient(True), gradient(False))
    assert (gradient(False).norm() / want.norm()) == pytest.approx(1, abs=0.1)


@pytest.mark.sweep
def test_activation_checkpointing_and_mixed_precision(four):
    four.run(checkpointed_in_bf16, {"dp_shard": 2, "ep": 2})


def refusals():
    refused("3 experts, which do not divide by ep=2", moe(num_experts=3), mesh(ep=2))
    refused("no plan for expert parallelism", llama(), mesh(ep=2))
    refused("applies FSDP itself", moe(), mesh(ep=2), fsdp=False)
    refused("3 experts, which do not divide by tp=2", moe("llama4_text", num_local_experts=3), mesh(tp=2))


def test_refusals(two):
    two.run(refusals)
