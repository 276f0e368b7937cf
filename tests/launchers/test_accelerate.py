"""`mixed_precision="fp8"`, alone and under Trainer: it trains as a plain loop does, resumes and saves."""

import os
from unittest import mock

import accelerated
import pytest
import torch
import transformers
from ranks import mesh
from support import held_bytes, llama, tokens, with_lora
from training_runs import (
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

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
FIRST_AND_LAST = ["model.layers.0.self_attn.q_proj", "lm_head"]


@pytest.fixture(autouse=True)
def patched():
    fp8bridge.patch()
    with mock.patch.dict(os.environ):
        yield
    accelerated.forget()


def model_of(seed=0):
    return llama(seed, num_hidden_layers=1, tie_word_embeddings=False)


def reference(backend, layout):
    """With what Accelerate chooses: its layers, its recipe and bf16 around them."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if backend == "TE":
        from transformer_engine.common.recipe import DelayedScaling

        options = {"backend": "te", "recipe": DelayedScaling(amax_history_len=4), "include": "lm_head"}
    else:
        options = {"backend": "torchao", "skip": FIRST_AND_LAST}
    if layout.startswith("fsdp"):
        options |= {"mesh": mesh(), "fsdp": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)}}
    model = fp8bridge.prepare(model_of(), **options)
    for buffer in model.buffers() if layout == "fsdp1" else ():  # its policy casts these too
        buffer.data = buffer.data.bfloat16()
    return plain_loop(model, autocast=True)


def launched(backend, layout):
    """The variables that `accelerate launch` makes of a config file."""
    fp8bridge.patch()
    settings = {"MIXED_PRECISION": "fp8", "FP8_BACKEND": backend, "FP8_AMAX_HISTORY_LENGTH": "4"}
    settings |= {"USE_FSDP": "true"} if layout.startswith("fsdp") else {}
    variables = {f"ACCELERATE_{name}": value for name, value in settings.items()}
    variables |= {"FSDP_VERSION": layout[-1], "FSDP_CPU_RAM_EFFICIENT_LOADING": "false", "FSDP_USE_ORIG_PARAMS": "true"}
    variables |= {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_SYNC_MODULE_STATES": "false"}
    variables |= {"FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"}
    variables |= {"FSDP_RESHARD_AFTER_FORWARD": "true" if layout == "fsdp2" else "FULL_SHARD"}
    return mock.patch.dict(os.environ, variables)


def in_fp8(model, backend):
    return len(fp8bridge.report(model).converted) == (8 if backend == "TE" else 6)


def a_loop_trains_resumes_and_saves(backend, layout, folder):
    from accelerate import Accelerator, load_checkpoint_in_model

    def start(seed):
        accelerated.reset(pose_as_gpus=layout.startswith("fsdp"))
        accelerator, model = Accelerator(cpu=True), model_of(seed)
        return accelerator, *accelerator.prepare(model, optimizer_for(model))

    def step(index):
        accelerator.backward(loss := model(batch(index), labels=batch(index)).loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    want, moved = reference(backend, layout)
    with launched(backend, layout):
        accelerator, model, optimizer = start(0)
        losses = [step(index) for index in range(STEPS - 2)]
        accelerator.save_state(folder / "state")
        accelerator.wait_for_everyone()
        losses += [step(STEPS - 2), step(STEPS - 1)]
        assert in_fp8(model, backend)
        assert_same_run(torch.stack(losses), want)
        accelerator.save_model(model, folder / "model")
        accelerator.wait_for_everyone()
        load_checkpoint_in_model(saved := model_of(1), str(folder / "model"))
        assert_same_run(trained(saved) - trained(model_of()), moved, "the weights")

        accelerator, model, optimizer = start(1)
        accelerator.load_state(folder / "state")
        assert [step(STEPS - 2), step(STEPS - 1)] == losses[-2:]


def trainer_trains_resumes_and_saves(backend, layout, folder):
    def start(name):
        accelerated.reset(pose_as_gpus=layout.startswith("fsdp"))
        return trainer_for(model_of, folder / name, accelerator_config={"use_configured_state": True})

    want, moved = reference(backend, layout)
    with launched(backend, layout):
        (whole := start("whole")).train()
        assert in_fp8(whole.model, backend)
        assert_same_run(losses_of(whole), averaged(want))
        evaluated = whole.evaluate()["eval_loss"]
        whole.save_model(folder / "model")
        whole.accelerator.wait_for_everyone()
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
        assert_same_run(trained(saved) - trained(model_of()), moved, "the weights")
        first = torch.stack([each["input_ids"] for each in whole.eval_dataset])
        assert evaluated == pytest.approx(saved(first, labels=first).loss.item(), rel=0.002)

        (resumed := start("resumed")).train(resume_from_checkpoint=str(folder / "whole" / f"checkpoint-{STEPS - 2}"))
        assert torch.equal(losses_of(resumed), losses_of(whole))


RUNS = [a_loop_trains_resumes_and_saves, trainer_trains_resumes_and_saves]


@pytest.mark.parametrize("run", RUNS)
def test_torchao_in_one_process(run, tmp_path):
    run("AO", "alone", tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("run", RUNS)
def test_torchao_on_ranks(two, run, layout, tmp_path):
    two.run(run, "AO", layout, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("run", RUNS)
def test_transformer_engine_on_ranks(te_two, run, layout, tmp_path):
    te_two.run(run, "TE", layout, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("run", RUNS)
def test_transformer_engine_on_one_rank(te_one, run, tmp_path):
    te_one.run(run, "TE", "alone", tmp_path)


@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_lora_on_a_stored_base_keeps_it_and_resumes(backend, tmp_path):
    def start(seed):
        model = with_lora(fp8bridge.prepare(llama(seed), backend, mode="inference"))
        with pytest.warns(fp8bridge.Fp8Warning, match="keeps it in place of Accelerate's"):
            accelerator = accelerated.accelerator(mixed_precision="fp8")
            return accelerator, accelerator.prepare(model, optimizer_for(model))[0]

    accelerator, model = start(0)
    assert {each.mode for each in fp8bridge.report(model).layers} == {"inference"}
    accelerator.save_state(tmp_path)
    held = sum(map(held_bytes, model.parameters()))
    assert (tmp_path / "model.safetensors").stat().st_size < 1.1 * held
    accelerator, other = start(1)
    accelerator.load_state(tmp_path)
    assert torch.equal(other(tokens(2, 9)).logits, model(tokens(2, 9)).logits)


def test_a_filter_chooses_the_layers_and_the_parameters_stay():
    from accelerate.utils import AORecipeKwargs

    handler = AORecipeKwargs(module_filter_func=lambda module, name: "mlp" in name or name == "lm_head")
    model = llama()
    before = list(model.parameters())
    accelerated.accelerator(mixed_precision="fp8", kwargs_handlers=[handler]).prepare(model)
    converted = {name.rpartition(".")[2] for name in fp8bridge.report(model).converted}
    assert converted == {"gate_proj", "up_proj", "down_proj", "lm_head"}
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
