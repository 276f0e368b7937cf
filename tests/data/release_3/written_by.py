"""Wrote this folder, at commit 91f92e7. The files stand for what users have stored: never write them again."""

import tempfile
from pathlib import Path

import diffusers
import peft
import torch
import transformers
from safetensors.torch import save_file
from support import data, mlp, tokens

import fp8bridge

HERE = Path(__file__).parent
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 128, "pad_token_id": 0, "tie_word_embeddings": True}


def mixtral():
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=2, **SIZES)).eval()


def write(name, model, **saving):
    fp8bridge.save(model, HERE / name, **saving)
    with torch.no_grad():
        saved = {"state": model.state_dict(), "logits": model(tokens(2, 5)).logits}
    torch.save(saved | {"converted": fp8bridge.report(model).converted}, HERE / name / "state.pt")
    torch.save(model, HERE / name / "model.pt")


# Folders, each with the weights of `stored`.
mixtral().save_pretrained(floats := tempfile.mkdtemp())
stored = fp8bridge.prepare(mixtral(), mode="inference", recipe="rowwise")
fp8bridge.export(stored, HERE / "export")
fp8bridge.convert(floats, HERE / "converted", recipe="rowwise")
stored.save_pretrained(HERE / "save_pretrained")
(HERE / "single_file").mkdir()
save_file({k: v for k, v in stored.state_dict().items() if k != "lm_head.weight"}, HERE / "single_file/model.safetensors")

# A model that knows its source, whose layout an export has looked up.
config = fp8bridge.Fp8Config(recipe="rowwise")
loaded = transformers.MixtralForCausalLM.from_pretrained(HERE / "export", quantization_config=config)
fp8bridge.export(loaded, tempfile.mkdtemp())
write("config", loaded)
write("calibrated", fp8bridge.prepare(mixtral(), mode="inference", recipe="tensorwise", calibration=[tokens(2, 9)]))
write("gradients", fp8bridge.prepare(mixtral(), mode="inference", recipe="blockwise", fp8_gradients=True))

trained = fp8bridge.prepare(mixtral(), recipe="rowwise", fp8_activations=True, fallback=False)
optimizer = torch.optim.SGD(trained.parameters(), 0.1, momentum=0.9)
trained(tokens(2, 5), labels=tokens(2, 5)).loss.backward()
optimizer.step()
optimizer.zero_grad()
write("trained", trained, optimizer=optimizer, extra={"momentum": optimizer.state[trained.model.norm.weight]})

others, x = {}, data(3, 32)
sizes = {"num_layers": 1, "num_single_layers": 0, "attention_head_dim": 4, "num_attention_heads": 1, "in_channels": 4}
sizes |= {"joint_attention_dim": 4, "pooled_projection_dim": 4, "axes_dims_rope": (0, 2, 2)}
diffusers.FluxTransformer2DModel(**sizes).save_pretrained(floats := tempfile.mkdtemp())
flux = diffusers.FluxTransformer2DModel.from_pretrained(floats, quantization_config=fp8bridge.Fp8Config())
flux.save_pretrained(HERE / "diffusers")
flux.fuse_qkv_projections()
inputs = data(1, 2, 4), data(1, 2, 4), data(1, 4), torch.ones(1), torch.zeros(2, 3), torch.zeros(2, 3)
others["flux"] = flux, inputs, flux(*inputs).sample.detach()
adapter = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
merged = peft.inject_adapter_in_model(adapter, fp8bridge.prepare(mlp(32, 32), mode="inference"))
merged[0].merge()
others["merged"] = merged, (x,), merged(x).detach()
for mode in ("train", "inference"):
    model = fp8bridge.prepare(mlp(32, 32), "torchao", mode=mode)
    others[f"torchao_{mode}"] = model, (x,), model(x).detach()
torch.save(others, HERE / "others.pt")
torch.save((fp8bridge.report(loaded), fp8bridge.compare(stored, mixtral(), tokens(2, 5))), HERE / "results.pt")
