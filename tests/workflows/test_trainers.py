"""Trainer, TRL and Lightning each train, and a resumed run ends where an unbroken one does."""

import copy
import math

import pytest
import torch
import transformers
from published_files import pretrained
from ranks import values
from support import error, llama, tokens, with_lora

import fp8bridge
from fp8bridge import Fp8Config

ARGUMENTS = {
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "learning_rate": 1e-2,
    "report_to": [],
    "use_cpu": True,
}
ARGUMENTS |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "bf16": False}


def flat(model):
    return torch.cat([values(each).detach().flatten() for each in model.parameters()])


def resumes(make, folder):
    """Returns the losses."""
    start = flat((whole := make(folder / "whole")).model)
    whole.train()
    (resumed := make(folder / "resumed")).train(resume_from_checkpoint=str(folder / "whole" / "checkpoint-2"))
    assert error(flat(resumed.model), flat(whole.model)) < 1e-6 and error(flat(whole.model), start) > 1e-3
    return [each["loss"] for each in whole.state.log_history if "loss" in each]


MODELS = {
    "train": lambda is_resumed: fp8bridge.prepare(llama(int(is_resumed))),
    "stored": lambda is_resumed: fp8bridge.prepare(llama(int(is_resumed)), mode="inference"),  # its norms train
    "lora": lambda _: with_lora(fp8bridge.prepare(llama(), mode="inference")),  # Trainer saves only the adapter
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.expects_warning("and the model has no adapter")
def test_trainer(tmp_path, name):
    rows = [{"input_ids": each, "labels": each} for each in tokens(8, 9)]
    resumes(
        lambda to: transformers.Trainer(
            MODELS[name](to.name == "resumed"), transformers.TrainingArguments(to, **ARGUMENTS), train_dataset=rows
        ),
        tmp_path,
    )


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.expects_warning("of the weights are in FP8")
def test_trls_sft(tmp_path, tiny_model, mode):
    import datasets
    import trl
    from peft import LoraConfig

    def make(to):
        torch.manual_seed(0)
        config = trl.SFTConfig(to, model_init_kwargs={"quantization_config": Fp8Config(mode=mode)}, **ARGUMENTS)
        rows = datasets.Dataset.from_dict({"text": [f"{n} and {n} make {2 * n}" for n in range(8)]})
        trainer = trl.SFTTrainer(
            str(tiny_model), config, train_dataset=rows, peft_config=None if mode == "train" else LoraConfig()
        )
        assert {each.mode for each in fp8bridge.report(trainer.model).layers} == {mode}
        return trainer

    resumes(make, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["config", "copy"])
@pytest.mark.expects_warning("of the weights are in FP8")
def test_trls_dpo_starts_level_with_its_reference(tmp_path, tiny_model, way):
    import datasets
    import trl

    def make(to):
        rows = datasets.Dataset.from_list(
            [{"prompt": f"{n} and {n}", "chosen": f" make {2 * n}", "rejected": " no"} for n in range(8)]
        )
        options = {"model_init_kwargs": {"quantization_config": Fp8Config(mode="train")}} if way == "config" else {}
        model = str(tiny_model) if options else fp8bridge.prepare(pretrained(tiny_model))
        reference = None if options else copy.deepcopy(model)
        return trl.DPOTrainer(model, reference, args=trl.DPOConfig(to, **options, **ARGUMENTS), train_dataset=rows)

    assert resumes(make, tmp_path)[0] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_lightning(tmp_path, name):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, is_resumed):
            super().__init__()
            self.model = MODELS[name](is_resumed)

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 1e-2)

    def fit(epochs, **options):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, logger=False, enable_checkpointing=False)
        trainer.fit(task := Task(bool(options)), torch.utils.data.DataLoader(tokens(4, 9), batch_size=2), **options)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return flat(task)

    half, whole = fit(1), fit(2)
    assert error(fit(2, ckpt_path=tmp_path / "1.ckpt"), whole) < 1e-6 and error(half, whole) > 1e-3


@pytest.mark.expects_warning("has no tokenizer")
@pytest.mark.parametrize("options", [{}, {"recipe": "rowwise"}, {"format": "fp8"}], ids=str)
def test_trainer_trains_the_linear_layers_of_a_plainly_loaded_folder(tmp_path, options):
    fp8bridge.patch()
    llama(hidden_size=128, intermediate_size=256, num_key_value_heads=4).save_pretrained(tmp_path / "float")
    fp8bridge.convert(tmp_path / "float", tmp_path / "fp8", **options)
    fp8bridge.load(twin := pretrained(tmp_path / "float"), tmp_path / "fp8")
    rows, start = [{"input_ids": each, "labels": each} for each in tokens(8, 9)], flat(twin)
    for model in (twin, pretrained(tmp_path / "fp8")):
        arguments = transformers.TrainingArguments(tmp_path / "run", **ARGUMENTS, optim="sgd")
        own = {"optimizers": (torch.optim.SGD(model.parameters(), 1e-2), None)} if options else {}
        (trainer := transformers.Trainer(model, arguments, train_dataset=rows, **own)).train()
    assert error(flat(model) - start, flat(twin) - start) < 1e-3
    trainer.save_model(tmp_path / "tuned")
    assert torch.equal(flat(pretrained(tmp_path / "tuned")), flat(model))


@pytest.mark.sweep
@pytest.mark.expects_warning("of the weights are in FP8")
def test_trls_sft_trains_the_linear_layers_of_a_converted_folder(tmp_path, tiny_model):
    import datasets
    import trl

    fp8bridge.patch()
    fp8bridge.convert(tiny_model, tmp_path / "fp8")
    fp8bridge.load(start := pretrained(tiny_model), tmp_path / "fp8")
    rows = datasets.Dataset.from_dict({"text": [f"{n} and {n} make {2 * n}" for n in range(8)]})
    trainer = trl.SFTTrainer(str(tmp_path / "fp8"), trl.SFTConfig(tmp_path / "run", **ARGUMENTS), train_dataset=rows)
    trainer.train()
    pairs = zip(trainer.model.named_parameters(), start.parameters(), strict=True)
    assert [name for (name, got), before in pairs if error(got, before) < 1e-3] == []


@pytest.mark.parametrize("recipe", ["weight_only", "rowwise"])
@pytest.mark.expects_warning("has no tokenizer")
def test_trainer_expands_what_model_init_loads_and_leaves_frozen_what_the_user_froze(tmp_path, recipe):
    def build():
        model = pretrained(tmp_path / "fp8")
        model.model.layers[0].requires_grad_(False)
        model.model.embed_tokens.requires_grad_(False)
        return model

    fp8bridge.patch()
    fp8bridge.export(fp8bridge.prepare(llama(), mode="inference", recipe=recipe), tmp_path / "fp8")
    model = transformers.Trainer(model_init=build, args=transformers.TrainingArguments(tmp_path, **ARGUMENTS)).model
    flags = [{each.requires_grad for each in layer.parameters()} for layer in model.model.layers]
    assert flags == [{False}, {True}] and model.model.layers[1].mlp.up_proj.weight.dtype == torch.float32
