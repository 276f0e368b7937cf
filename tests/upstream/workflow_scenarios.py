"""What PEFT, diffusers and transformers do to a model's weights, and the failure that each patch cures."""

import copy
import tempfile
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from published_files import pretrained, written
from ranks import mesh, values
from scripts import cures
from support import FP8_OUTPUT, data, error, flux, flux_inputs, flux_loss, llama, mlp, tokens, with_lora
from torch import nn

import fp8bridge
from fp8bridge.tensor.wrappers import is_fp8


@cures(
    "peft-tensor-parallel",
    "another adapter|mixed torch.Tensor and DTensor|size of tensor|DID NOT RAISE",
    ranks="two",
    needs="transformers",
)
def lora_after_tensor_parallelism():
    from peft.tuners.lora import layer

    model = fp8bridge.prepare(llama(), mesh=mesh(tp=2), mode="inference")
    if not hasattr(layer, "_get_in_out_features"):
        with pytest.raises(fp8bridge.Error, match="Attach the adapter first"):
            with_lora(model)
        return
    model, whole = with_lora(model), with_lora(fp8bridge.prepare(llama(), mode="inference"))
    pairs = zip(model.parameters(), whole.parameters(), strict=True)
    assert all(values(a).shape == b.shape and torch.equal(values(a), values(b)) for a, b in pairs), "another adapter"
    assert error(model(tokens(2, 5)).logits, whole(tokens(2, 5)).logits) < 1e-5


@cures("peft-adapter-dtype", "loat8", needs="diffusers")
def lora_after_layerwise_casting():
    from peft import LoraConfig

    model, exact = flux(), flux()
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    exact.load_state_dict(model.state_dict())
    for each in (model, exact):
        torch.manual_seed(0)
        each.add_adapter(LoraConfig(r=4, target_modules=["to_q"], init_lora_weights=False))
    assert error(flux_loss(model, 0), flux_loss(exact, 0)) < 1e-5, "rounded to float8"


def footprint_falls(model):
    floats = model.get_memory_footprint()
    layers = fp8bridge.report(fp8bridge.prepare(model, mode="inference")).layers
    saved = sum(4 * each.shape[0] * each.shape[1] - each.bytes for each in layers)
    assert model.get_memory_footprint() == floats - saved, "does not fall"


cures("transformers-footprint", "does not fall")(lambda: footprint_falls(llama()))
cures("diffusers-footprint", "does not fall")(lambda: footprint_falls(flux()))


def dequantizes(model, loss):
    want = loss(fp8bridge.prepare(model, mode="inference"))
    assert model.dequantize() is model and error(loss(model), want) < 1e-5
    assert all(type(each) is nn.Parameter for each in model.parameters())


@cures("transformers-dequantize")
def dequantizing_in_transformers():
    dequantizes(llama(), lambda model: model(tokens(2, 5)).logits)


@cures("diffusers-dequantize")
def dequantizing_in_diffusers():
    dequantizes(flux(), lambda model: flux_loss(model, 0))


@cures("transformers-frozen-training", "no warning", needs="accelerate")
def trainer_without_an_adapter():
    from transformers import Trainer, TrainingArguments

    def is_warned(model):
        rows = [{"input_ids": row, "labels": row} for row in tokens(2, 5)]
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            arguments = TrainingArguments(folder, max_steps=1, use_cpu=True, report_to=[], save_strategy="no")
            Trainer(model, arguments, train_dataset=rows).train()
        return any("Only norms, embeddings" in str(each.message) for each in seen)

    assert not is_warned(with_lora(fp8bridge.prepare(llama(), mode="inference")))
    assert is_warned(fp8bridge.prepare(llama(), mode="inference")), "no warning"


@cures("peft-modules-to-save", "NoneType|cannot be trained|frozen")
def training_a_copy_of_a_stored_layer():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["0"], modules_to_save=["2"])
    gradients = []
    for model in (mlp(32, 64, 32), fp8bridge.prepare(mlp(32, 64, 32), mode="inference")):
        model = peft.get_peft_model(model, config)
        model(data(16, 32)).backward(data(16, 32, seed=1))
        gradients.append(model.base_model.model[2].modules_to_save["default"].weight.grad)
    assert error(*gradients) < FP8_OUTPUT


@cures("diffusers-fusion", "are float")
def fusing_projections():
    for options in ({"mode": "inference"}, {"mode": "inference", "recipe": "tensorwise"}, {"recipe": "rowwise"}):
        model = fp8bridge.prepare(flux(), **options)
        want = flux_loss(model, 0)
        model.fuse_qkv_projections()
        got = flux_loss(model, 0)
        assert "transformer_blocks.0.attn.to_qkv" in fp8bridge.report(model).converted, "are float"
        assert error(got, want) < 1e-5


@cures("diffusers-group-offload")
def group_offloading_to_disk():
    from diffusers.hooks.group_offloading import ModuleGroup

    if not hasattr(ModuleGroup, "_offload_to_disk"):
        return
    model = fp8bridge.prepare(flux(), mode="inference")
    # Older versions look one up, and use it only for streams.
    with_an_accelerator = mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), with_an_accelerator:
        want = flux_loss(model, 0)
        model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=folder)
        assert all(torch.equal(flux_loss(model, 0), want) for _ in range(2)) and is_fp8(model.proj_out.weight)
        for options in ({}, {"low_cpu_mem_usage": True}):
            model = fp8bridge.prepare(flux(), mode="inference")
            guards = [weakref.ref(each) for each in model.parameters()]  # as a compiled block has them
            model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, **options)
            assert all(torch.equal(flux_loss(model, 0), want) for _ in range(2))
            assert all(guard() is each for guard, each in zip(guards, model.parameters(), strict=True))


@cures("diffusers-modelopt-config", needs="modelopt")
def diffusers_own_modelopt_config():
    import diffusers
    from modelopt.torch.quantization import config

    if not hasattr(diffusers, "NVIDIAModelOptConfig") or isinstance(config._default_disabled_quantizer_cfg, dict):
        return
    with tempfile.TemporaryDirectory() as folder:
        flux().save_pretrained(folder)
        model = type(flux()).from_pretrained(
            folder, quantization_config=diffusers.NVIDIAModelOptConfig(quant_type="FP8")
        )
    assert model.x_embedder._parameters["weight"].element_size() == 1
    assert error(flux_loss(model, 0), flux_loss(flux(), 0)) < 0.02
    assert 0.001 < error(model(*flux_inputs(0)).sample, flux()(*flux_inputs(0)).sample) < FP8_OUTPUT


@cures("modelopt-idle-amax", "mixes up", ranks="two")
def each_rank_misses_another_expert():
    import modelopt.torch.quantization as mtq

    used = [(0, 2), (1, 2)]
    experts = nn.ModuleList(mlp(32, 32, seed=seed)[0] for seed in range(3))

    def batch(rank, index):
        return data(16, 32, seed=10 * rank + index) * 10**index

    mtq.quantize(
        experts,
        copy.deepcopy(mtq.FP8_DEFAULT_CFG),
        lambda _: [experts[n](batch(dist.get_rank(), n)) for n in used[dist.get_rank()]],
    )
    wanted = [max(batch(rank, n).abs().max() for rank in (0, 1) if n in used[rank]) for n in range(3)]
    assert [each.input_quantizer.amax for each in experts] == wanted, "mixes up"
    assert [each.weight_quantizer.amax for each in experts] == [each.weight.abs().max() for each in experts]


@cures("peft-unmerge", "not what it was", needs="transformers")
def merging_and_unmerging():
    model = with_lora(fp8bridge.prepare(llama(), mode="inference"))
    before = [values(each).clone() for each in model.parameters()]
    for _ in range(2):
        model.merge_adapter()
        assert not all(map(torch.equal, map(values, model.parameters()), before))
        model.unmerge_adapter()
    assert all(map(torch.equal, map(values, model.parameters()), before)), "not what it was"


@cures("peft-sharded-unload", "mixed torch.Tensor and DTensor", ranks="two")
def unloading_a_sharded_adapter():
    import peft

    def adapted(**sharding):
        config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
        return fp8bridge.prepare(peft.get_peft_model(mlp(32, 64, 32), config), mode="inference", **sharding)

    merged, x = adapted(mesh=mesh()).merge_and_unload(), data(5, 32)
    assert error(merged(x), adapted().merge_and_unload()(x)) < 1e-5


@cures("trl-rollouts", "sent floats", needs="trl")
def syncing_an_engine_that_started_from_an_fp8_folder():
    """It checks what is handed to the engine. `make engines` checks what vLLM makes of that."""
    from trl.generation.vllm_generation import VLLMGeneration

    generation = mock.MagicMock(mode="colocate", enable_sleep_mode=False)
    with tempfile.TemporaryDirectory() as folder:
        fp8bridge.export(llama(), folder, recipe="rowwise")
        generation.model = pretrained(folder, quantization_config=fp8bridge.Fp8Config(mode="train", recipe="rowwise"))
        VLLMGeneration.sync_weights(generation)
        assert generation.llm.collective_rpc.called, "it has sent floats"
        sent, want = (
            dict(generation.llm.collective_rpc.call_args.kwargs["kwargs"]["weights_iterator"]),
            written(Path(folder))[0],
        )
        assert sent.keys() == want.keys() and all(
            error(sent[key].float(), each.float()) < 1e-6 for key, each in want.items()
        )
        generation.model = pretrained(
            folder, quantization_config=fp8bridge.Fp8Config(mode="train", recipe="tensorwise")
        )
        with pytest.raises(fp8bridge.Error, match="differs from the model in"):
            VLLMGeneration._init_vllm(generation)
