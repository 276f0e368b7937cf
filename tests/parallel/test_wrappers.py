"""A prepared model under DDP, FSDP1, Accelerate and Trainer, and with LoRA."""

import copy
import functools

import accelerated
import pytest
import torch
import torch.distributed as dist
from ranks import device, mesh, values
from sharded_checks import (
    WHOLE_MODEL,
    assert_each_parameter_trains,
    assert_llama_matches,
    gathered_bytes,
    refused,
    warns_once,
)
from support import EVERY, STORED, TRAINED, error, held_bytes, label, llama, tokens, with_lora
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.nn.parallel import DistributedDataParallel

import fp8bridge

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")

FEW = [TRAINED[0], TRAINED[4], STORED[0], STORED[5]]


def fsdp1(model, **options):
    policy = functools.partial(size_based_auto_wrap_policy, min_num_params=20_000)
    place = torch.device(device(), 0 if device() == "cuda" else None)
    return FullyShardedDataParallel(
        model, device_id=place, auto_wrap_policy=policy, sync_module_states=place.type == "cuda", **options
    )


WRAPS = {
    "ddp": DistributedDataParallel,
    "flat": fsdp1,
    "original": functools.partial(fsdp1, use_orig_params=True),
}


def batch_of(rank):
    return tokens(2, 8, rank).to(device())


def assert_trains_alike(wrapped, whole):
    """One step of SGD, judged by the logits after it."""
    ranks = range(dist.get_world_size())
    for model, batches, rate in ((wrapped, [dist.get_rank()], 0.5), (whole, ranks, 0.5 / len(ranks))):
        for batch in map(batch_of, batches):
            model(batch, labels=batch, use_cache=False).loss.backward()
        torch.optim.SGD([each for each in model.parameters() if each.requires_grad], rate).step()
    with torch.no_grad():
        assert error(wrapped(batch_of(9)).logits, whole(batch_of(9)).logits) < (
            WHOLE_MODEL if device() == "cpu" else 0.05
        )


def wrapped_matches(options, wrap):
    def build(seed=0):
        return fp8bridge.prepare(llama(seed, tie_word_embeddings=False).to(device()), **options)

    model = build(dist.get_rank() if wrap == "ddp" else 0)  # DDP starts from rank 0's weights
    wrapped = WRAPS[wrap](model)
    assert_trains_alike(wrapped, build())
    report = fp8bridge.report(wrapped)
    assert len(report.layers) == 14 and report.layers[0].shape == (64, 64)
    if options["mode"] == "inference":
        assert held_bytes(model.model.layers[0].mlp.up_proj.weight) <= 1.1 * 160 * 64


@pytest.mark.parametrize(
    "wrap", [pytest.param(each, marks=pytest.mark.covers("DDP" if each == "ddp" else "FSDP1")) for each in WRAPS]
)
@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.expects_warning("FSDP1 cannot shard")
@pytest.mark.pairwise(quick=8)
def test_ddp_and_fsdp1(two, options, wrap):
    two.run(wrapped_matches, options, wrap)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("options", FEW, ids=label)
@pytest.mark.expects_warning("FSDP1 cannot shard")
def test_ddp_and_fsdp1_on_one_gpu(one_card, options, wrap):
    one_card.run(wrapped_matches, options, wrap)


def fsdp1_particulars():
    from fp8bridge import patches

    patches.disable(["torch-fsdp1-stored"])  # it warns once per process
    with warns_once("FSDP1 cannot shard.*FSDP2 can"):
        for _ in range(2):
            fsdp1(fp8bridge.prepare(llama(), mode="inference"))
    refused("before FullyShardedDataParallel", fsdp1(llama()), None)
    for mode in ("train", "inference"):
        whole = fp8bridge.prepare(llama(tie_word_embeddings=False), mode=mode)
        mixed = fsdp1(copy.deepcopy(whole), mixed_precision=MixedPrecision(torch.bfloat16))
        out = mixed(batch_of(0)).logits
        assert out.dtype == torch.bfloat16 and error(out, whole(batch_of(0)).logits) < 0.08


def test_fsdp1_warns_once_refuses_the_wrong_order_and_mixes_precision(two):
    two.run(fsdp1_particulars)


def lora_trains_and_merges(options, first, wrap):
    def build(**more):
        if first == "lora":
            return fp8bridge.prepare(with_lora(llama()), **options, **more)
        return fp8bridge.prepare(with_lora(fp8bridge.prepare(llama(), **options)), **more)

    model, whole = build(mesh=mesh()) if wrap == "fsdp2" else build(), build()
    assert_trains_alike(model if wrap == "fsdp2" else DistributedDataParallel(model), whole)
    assert all("lora" in name for name, each in model.named_parameters() if each.requires_grad)
    layer = whole.base_model.model.model.layers[0].self_attn.q_proj
    want = values(layer.weight) + layer.get_delta_weight("default")
    merged = model.merge_and_unload().model.layers[0].self_attn.q_proj
    assert error(values(merged.weight), want) < 0.04 and held_bytes(merged.weight) <= 1.1 * 64 * 64


@pytest.mark.parametrize("wrap", ["fsdp2", "ddp"])
@pytest.mark.parametrize("first", ["lora", "prepare"])
@pytest.mark.parametrize("options", [STORED[0], STORED[3], STORED[4], STORED[5]], ids=label)
@pytest.mark.pairwise(quick=3)
def test_lora_on_a_stored_base(two, options, first, wrap):
    two.run(lora_trains_and_merges, options, first, wrap)


def through_accelerate(options, sharded, efficient=False):
    plugin = {"fsdp_plugin": accelerated.fsdp2(cpu_ram_efficient_loading=efficient)} if sharded else {}
    accelerator = accelerated.accelerator(**plugin)
    model = fp8bridge.prepare(llama(dist.get_rank() * efficient), **options)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    assert_llama_matches(model, options, {"dp_shard": 2})
    assert_each_parameter_trains(model, optimizer, optimizer.step)
    assert {layer.gathered for layer in fp8bridge.report(model).layers} == {"fp8" if sharded else None}


@pytest.mark.parametrize("how", [(False,), (True,), (True, True)], ids=["ddp", "fsdp2", "efficient-loading"])
@pytest.mark.parametrize("options", FEW, ids=label)
@pytest.mark.pairwise(quick=3)
def test_accelerator_prepare(two, options, how):
    two.run(through_accelerate, options, *how)


def on_accelerates_mesh(options):
    from accelerate import ParallelismConfig

    config = ParallelismConfig(dp_shard_size=2, tp_size=2)
    over = accelerated.accelerator(parallelism_config=config, fsdp_plugin=accelerated.fsdp2()).torch_device_mesh
    assert_llama_matches(fp8bridge.prepare(llama(), mesh=over, **options), options, {"dp_shard": 2, "tp": 2})


def test_accelerates_mesh_is_taken_as_it_is(four):
    four.run(on_accelerates_mesh, TRAINED[0])


def through_trainer(options, sharded, folder):
    from transformers import Trainer, TrainingArguments

    accelerated.reset(pose_as_gpus=False)
    model = fp8bridge.prepare(llama(), **options)
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2}} if sharded else {}
    arguments = TrainingArguments(folder, max_steps=1, use_cpu=True, save_strategy="no", disable_tqdm=True, **fsdp)
    accelerated.reset(pose_as_gpus=sharded)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens(16, 8)])
    before = {name: each.detach().clone() for name, each in model.named_parameters() if each.requires_grad}
    with gathered_bytes() as sent:
        trainer.train()
    after = {name: each for name, each in model.named_parameters() if each.requires_grad}
    held = [each for group in trainer.optimizer.param_groups for each in group["params"]]
    assert sorted(map(id, held)) == sorted(map(id, after.values())) and bool(sent) >= sharded
    assert all(0 < error(values(after[name].detach()), before[name]) < 1 for name in before)
    assert {layer.gathered for layer in fp8bridge.report(model).layers} == {"fp8" if sharded else None}


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize("options", FEW, ids=label)
@pytest.mark.expects_warning("and the model has no adapter")
@pytest.mark.pairwise(quick=2)
def test_trainer(two, options, sharded, tmp_path):
    two.run(through_trainer, options, sharded, str(tmp_path))
