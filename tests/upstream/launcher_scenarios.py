"""What launchers and exporters do with a model, and the failure that each patch cures."""

import io
import os
import tempfile
from pathlib import Path
from unittest import mock

import accelerated
import pytest
import torch
import torch.distributed as dist
from scripts import cures, fp8_train
from support import data, error, llama, mlp
from training_runs import rows, trained

import fp8bridge

X = data(16, 32)


def stored(seed=0):
    return fp8bridge.prepare(mlp(32, 64, 32, seed=seed).eval(), mode="inference")


@cures("safetensors-weights")
def a_state_dict_comes_back():
    from safetensors.torch import load_file, save_file

    with tempfile.TemporaryDirectory() as folder:
        save_file(stored().state_dict(), f"{folder}/file")
        (floats := mlp(32, 64, 32, seed=1)).load_state_dict(load_file(f"{folder}/file"))
    assert error(floats(X), stored()(X)) < 1e-5


@cures("accelerate-safetensors", "for values|Float8_e4m3fn")
def a_file_is_spread_over_devices():
    from accelerate import dispatch_model, load_checkpoint_in_model
    from safetensors.torch import save_file

    with tempfile.TemporaryDirectory() as folder:
        save_file(stored().state_dict(), path := f"{folder}/model.safetensors", {"format": "pt"})
        other = mlp(32, 64, 32, seed=1)
        load_checkpoint_in_model(other, path, {"0": "cpu", "2": "disk"}, offload_folder=folder)
        other = dispatch_model(other, {"0": "cpu", "1": "cpu", "2": "disk"}, "cpu", offload_dir=folder)
        got = other(X)
    assert error(got, stored()(X)) < 1e-5, "it took codes for values"


@cures("peft-safetensors", "without its scales", needs="transformers")
def an_adapter_with_its_embeddings():
    from peft import LoraConfig, get_peft_model
    from safetensors import safe_open

    model = fp8bridge.prepare(llama(tie_word_embeddings=False), mode="inference", include="*embed_tokens")
    want = model.get_input_embeddings().weight.dequantize()
    with tempfile.TemporaryDirectory() as folder:
        get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(folder, save_embedding_layers=True)
        saved = safe_open(f"{folder}/adapter_model.safetensors", "pt")
        got = saved.get_tensor("base_model.model.model.embed_tokens.weight")
    assert torch.equal(got.float(), want), "without its scales"


@cures("torchao-storage", needs="accelerate")
def accelerate_saves_all_gather_weights():
    from safetensors.torch import load_file

    model = fp8_train(mlp(32, 64, 32), enable_fsdp_float8_all_gather=True)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        accelerated.accelerator().save_model(model, folder)
        accelerated.forget()
        saved = load_file(f"{folder}/model.safetensors")
    assert all(torch.equal(saved[name], each) for name, each in mlp(32, 64, 32).state_dict().items())


@cures("accelerate-ao-conversion", "do not train")
def accelerates_own_fp8_trains():
    from accelerate import utils
    from torchao.float8 import Float8LinearConfig

    if not hasattr(utils, "AORecipeKwargs"):
        return
    handler = utils.AORecipeKwargs(Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True))
    model = mlp(32, 32, 32, 32)
    with mock.patch.dict(os.environ):
        accelerator = accelerated.accelerator(mixed_precision="fp8", kwargs_handlers=[handler])
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        model(X).square().sum().backward()
        optimizer.step()
        accelerated.forget()
    assert hasattr(model[2], "linear_mm_config")
    assert error(model[2].weight + 0, mlp(32, 32, 32, 32)[2].weight) > 0.01, "the FP8 layers do not train"


@cures("transformers-fp8-precision", "without FP8", needs="accelerate")
def bf16_leaves_the_config_files_fp8_on():
    from transformers import TrainingArguments

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ACCELERATE_MIXED_PRECISION="fp8"):
        arguments = TrainingArguments(folder, bf16=True, use_cpu=True, report_to=[])
    accelerated.forget()
    assert getattr(arguments, "mixed_precision", "fp8") == "fp8", "it trains without FP8"


@cures("accelerate-te-config-file", "are ignored", ranks="te_two")
def the_settings_of_a_config_file():
    from accelerate.utils import TERecipeKwargs

    written = {"LEN": "1024", "LENGTH": "16"}  # the launcher adds its default to what the file says
    variables = {f"ACCELERATE_FP8_AMAX_HISTORY_{name}": value for name, value in written.items()}
    with mock.patch.dict(os.environ, variables, ACCELERATE_FP8_AMAX_COMPUTE_ALGORITHM="max"):
        assert TERecipeKwargs().to_kwargs() == {"amax_history_len": 16, "amax_compute_algo": "max"}, "they are ignored"
        assert TERecipeKwargs(amax_history_len=8).amax_history_len == 8


@cures("transformers-te-history", "without its history", ranks="te_two")
def trainer_resumes_delayed_scaling():
    import transformers
    from transformer_engine.common.recipe import DelayedScaling

    def start(name):
        model = fp8bridge.prepare(llama(num_hidden_layers=1), "te", recipe=DelayedScaling(amax_history_len=4))
        settings = {"max_steps": 3, "save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
        kept = {"use_configured_state": True}
        arguments = transformers.TrainingArguments(Path(folders[0], name), accelerator_config=kept, **settings)
        return transformers.Trainer(model, arguments, train_dataset=rows())

    dist.broadcast_object_list(folders := [tempfile.mkdtemp()])
    accelerated.reset(pose_as_gpus=False)
    (whole := start("whole")).train()
    dist.barrier()
    (resumed := start("resumed")).train(resume_from_checkpoint=f"{folders[0]}/whole/checkpoint-2")
    assert torch.equal(trained(resumed.model), trained(whole.model)), "without its history"


@cures("deepspeed-engine", ranks="two")
def deepspeed_takes_stored_weights():
    engine = accelerated.deepspeed().initialize(model=stored(), config={"train_batch_size": 2})[0]
    assert torch.equal(engine(X), stored()(X))


@cures("torch-export-stored", "needs fp8bridge|Fp8Tensor|subclass")
def an_exported_program_has_plain_tensors():
    program = torch.export.export(stored(), (X,))
    assert {type(each) for each in program.state_dict.values()} <= {torch.Tensor, torch.nn.Parameter}, "needs fp8bridge"
    assert error(program.module()(X), stored()(X)) < 1e-5


@cures("torch-trace-stored", "needs fp8bridge")
def a_traced_module_has_plain_tensors():
    traced = torch.jit.trace(stored(), X)
    assert any(each.dtype == torch.float8_e4m3fn for each in traced.state_dict().values()), "needs fp8bridge"
    assert error(traced(2 * X), stored()(2 * X)) < 1e-5


@cures("torch-onnx-stored", "no weight in FP8|invalid|storage|JitScalarType", needs="onnx")
def a_traced_onnx_graph_has_fp8_weights():
    import onnx
    from onnx.reference import ReferenceEvaluator

    torch.onnx.export(stored(), (X,), file := io.BytesIO(), input_names=["x"], dynamo=False, opset_version=19)
    graph = onnx.load_from_string(file.getvalue())
    assert [each.op_type for each in graph.graph.node].count("DequantizeLinear") == 2, "no weight in FP8"
    assert error(torch.from_numpy(ReferenceEvaluator(graph).run(None, {"x": X.numpy()})[0]), stored()(X)) < 1e-5


@cures("modelopt-uncalibrated-export", needs="transformers")
def modelopts_exporter_asks_for_calibration():
    from modelopt.torch.export import export_hf_checkpoint, unified_export_hf

    if hasattr(unified_export_hf, "_prepare_model_for_export"):
        model = fp8bridge.prepare(llama(architectures=["LlamaForCausalLM"]), "modelopt")
        with tempfile.TemporaryDirectory() as folder, pytest.raises(fp8bridge.Error, match="needs calibration"):
            export_hf_checkpoint(model, export_dir=folder)
