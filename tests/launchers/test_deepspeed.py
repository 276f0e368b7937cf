"""The real DeepSpeed on CPU ranks. `make launchers` runs these, with it on the path."""

import os
from importlib.util import find_spec
from unittest import mock

import accelerated
import pytest
import torch
import torch.distributed as dist
import transformers
from expert_checks import moe
from published_files import pretrained
from support import FP8_OUTPUT, ROUNDING, data, error, held_bytes, llama, mlp, tokens, with_lora
from training_runs import (
    BATCH,
    STEPS,
    assert_same_run,
    averaged,
    batch,
    losses_of,
    optimizer_for,
    plain_loop,
    trained,
    trainer_for,
)

import fp8bridge
from fp8bridge import Fp8Config
from fp8bridge.tensor.wrappers import is_fp8

pytestmark = [
    pytest.mark.launchers,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed"),
    pytest.mark.expects_warning("The same recipe runs on fp8bridge's", "ZeRO-3 cannot partition"),
]


def config_for(stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    sizes = {"train_micro_batch_size_per_gpu": BATCH, "train_batch_size": 2 * BATCH, "gradient_clipping": 0}
    return {"zero_optimization": zero, "zero_allow_untested_optimizer": True} | sizes | more


def engine_for(model, stage, **more):
    config = config_for(stage, **more)
    return accelerated.deepspeed().initialize(model=model, optimizer=optimizer_for(model), config=config)[0]


def step(engine, index):
    engine.backward(loss := engine(batch(index), labels=batch(index)).loss)
    engine.step()
    return loss.detach()


def build(options, seed=0):
    model = fp8bridge.prepare(llama(seed, num_hidden_layers=1), **options)
    return with_lora(model) if options["mode"] == "inference" else model


def a_loop_trains_and_resumes(options, stage, folder):
    want, moved = plain_loop(build(options))
    engine = engine_for(model := build(options, dist.get_rank()), stage)  # it gives every rank the first one's weights
    losses = [step(engine, index) for index in range(STEPS - 2)]
    engine.save_checkpoint(folder)
    losses += [step(engine, STEPS - 2), step(engine, STEPS - 1)]
    assert_same_run(torch.stack(losses), want)
    with accelerated.deepspeed().zero.GatheredParameters(list(model.parameters())):
        assert_same_run(trained(model) - trained(build(options)), moved, "the weights")
    layers = fp8bridge.report(model).layers
    assert [each.shape for each in layers] == [each.shape for each in fp8bridge.report(build(options)).layers]
    stored = [each for each in model.parameters() if is_fp8(each)]
    assert len(stored) == 7 * (options["mode"] == "inference")
    assert all(held_bytes(each) < 1.1 * each.numel() for each in stored)

    engine = engine_for(build(options, 5), stage)
    engine.load_checkpoint(folder)
    assert [step(engine, STEPS - 2), step(engine, STEPS - 1)] == losses[-2:]
    if stage > 1:  # below that, it leaves out the frozen parameters of any model
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        (joined := build(options, 5)).load_state_dict(get_fp32_state_dict_from_zero_checkpoint(folder))
        assert_same_run(joined(batch(STEPS - 2), labels=batch(STEPS - 2)).loss, losses[-2])


TRAIN, STORE = {"mode": "train"}, {"mode": "inference"}
LOOPS = [(options, stage) for options in (TRAIN, STORE) for stage in range(4)]
LOOPS += [(STORE | {"recipe": "rowwise"}, 3), (STORE | {"backend": "torchao"}, 3), (TRAIN | {"backend": "torchao"}, 3)]


@pytest.mark.parametrize(("options", "stage"), LOOPS, ids=str)
def test_a_loop(two, options, stage, tmp_path):
    two.run(a_loop_trains_and_resumes, options, stage, tmp_path)


def trainer_trains_resumes_and_saves(mode, way, stage, folder):
    def load():
        if way == "config":
            model = pretrained(folder / "base", quantization_config=Fp8Config(mode=mode))
        else:
            model = fp8bridge.prepare(pretrained(folder / "base"), mode=mode)
        if stage == 3 and mode == "train":
            assert not any(each.numel() for each in model.parameters()), "they are partitioned from the start"
        return with_lora(model) if mode == "inference" else model

    def start(name):
        accelerated.reset(pose_as_gpus=False)
        return trainer_for(load, folder / name, deepspeed=config_for(stage))

    accelerated.deepspeed()
    want, _ = plain_loop(reference := build({"mode": mode}))
    try:
        with mock.patch.dict(os.environ):
            (whole := start("whole")).train()
            assert whole.model_wrapped.zero_optimization_stage() == stage
            assert len(fp8bridge.report(whole.model).layers) == 7
            assert_same_run(losses_of(whole), averaged(want))
            whole.save_model(folder / "model")
            checkpoint = folder / "whole" / f"checkpoint-{STEPS - 2}"
            (resumed := start("resumed")).train(resume_from_checkpoint=str(checkpoint))
            assert torch.equal(losses_of(resumed), losses_of(whole))
    finally:
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        accelerated.forget()
    if mode == "train":
        saved = pretrained(folder / "model")
    else:
        import peft

        saved = peft.PeftModel.from_pretrained(pretrained(folder / "base"), folder / "model", is_trainable=True)
    assert_same_run(trained(saved), trained(reference), "the weights")


WAYS = [("prepare", 0), ("config", 1), ("prepare", 2), ("prepare", 3), ("config", 3)]


@pytest.mark.parametrize(("way", "stage"), WAYS)
@pytest.mark.parametrize("mode", ["train", "inference"])
def test_trainer(two, mode, way, stage, tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    two.run(trainer_trains_resumes_and_saves, mode, way, stage, tmp_path)


def experts_run_in_bf16(mode):
    model = fp8bridge.prepare(moe(), mode=mode)
    want = fp8bridge.prepare(moe(), mode=mode).bfloat16()(batch(0)).logits
    engine = engine_for(model, 3, bf16={"enabled": True})
    with torch.no_grad():
        # In training the inputs are rounded too, which turns the last bits of another cast into whole gaps.
        assert error(engine(batch(0)).logits, want) < (FP8_OUTPUT if mode == "train" else ROUNDING[torch.bfloat16])
    assert step(engine, 0) > step(engine, 0)
    assert any("experts" in name for name in fp8bridge.report(model).converted)


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_experts_in_bf16(two, mode):
    two.run(experts_run_in_bf16, mode)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * torch.nn.functional.linear(x, self.weight, self.bias)


def a_subclass_keeps_its_fp8_backward():
    def make():
        torch.manual_seed(0)
        return fp8bridge.prepare(Doubled(32, 32))

    x, plain = data(4, 32).requires_grad_(), make()
    (want,) = torch.autograd.grad(plain(x).square().sum(), x)
    (engine := engine_for(make(), 3)).backward(engine(x).square().sum())
    assert error(x.grad, want) < 1e-5


def test_a_subclass_of_linear(two):
    two.run(a_subclass_keeps_its_fp8_backward)


def a_partitioned_model_is_written_only_whole(folder):
    zero = accelerated.deepspeed().zero
    model = fp8bridge.prepare(llama(), mode="inference", recipe="rowwise")
    want, engine = model(tokens(2, 9)).logits, engine_for(model, 3)
    for write in (fp8bridge.export, fp8bridge.save, type(model).save_pretrained):
        with pytest.raises(fp8bridge.Error, match="GatheredParameters"):
            write(model, folder / "refused")
    state = engine._zero3_consolidated_16bit_state_dict()  # as Trainer gets it
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "saved", state_dict=state)
    with zero.GatheredParameters(list(model.parameters())):
        if dist.get_rank() == 0:
            fp8bridge.export(model, folder / "exported")
    dist.barrier()
    for name in ("saved", "exported"):
        loaded = pretrained(folder / name, quantization_config=Fp8Config(recipe="rowwise"))
        assert torch.equal(loaded(tokens(2, 9)).logits, want)
    assert not (folder / "refused").exists()


@pytest.mark.expects_warning("has no tokenizer")
def test_writing_a_partitioned_model(two, tmp_path):
    two.run(a_partitioned_model_is_written_only_whole, tmp_path)


def an_fp8_file_loads_under_zero3(folder):
    from transformers.integrations import deepspeed

    accelerated.deepspeed()
    fp8bridge.patch()
    want = pretrained(folder, quantization_config=Fp8Config())(batch(0)).logits
    in_force = deepspeed.HfDeepSpeedConfig(config_for(3))
    try:
        models = [pretrained(folder, quantization_config=Fp8Config(mode=each)) for each in ("inference", "train")]
        with pytest.raises(fp8bridge.Error, match="needs whole weights"):
            fp8bridge.prepare(pretrained(folder.parent / "floats"), "modelopt")
    finally:
        deepspeed.unset_hf_deepspeed_config()
    stored, training = (engine_for(each, 3)(batch(0)).logits for each in models)
    assert in_force.is_zero3() and error(stored, want) < 1e-5 and 1e-3 < error(training, want) < FP8_OUTPUT


@pytest.mark.expects_warning("has no tokenizer")
def test_an_fp8_file_under_zero3(two, tmp_path):
    llama().save_pretrained(tmp_path / "floats")
    fp8bridge.export(fp8bridge.prepare(llama(), mode="inference"), tmp_path / "fp8")
    two.run(an_fp8_file_loads_under_zero3, tmp_path / "fp8")


def each_rank_keeps_its_own_experts():
    deepspeed = accelerated.deepspeed()
    from deepspeed.moe.layer import MoE

    layer = MoE(32, mlp(32, 32, seed=dist.get_rank()), num_experts=2, ep_size=2)
    (expert,) = fp8bridge.prepare(layer, mode="inference", skip="*.gate").deepspeed_moe.experts.deepspeed_experts
    want = expert[0].weight.dequantize()
    deepspeed.initialize(model=layer, config=config_for(0))
    assert torch.equal(expert[0].weight.dequantize(), want)


def test_deepspeeds_own_experts(two):
    two.run(each_rank_keeps_its_own_experts)
