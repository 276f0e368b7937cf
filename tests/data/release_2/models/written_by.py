"""Wrote this folder, at commit 3ae5d90. The files stand for what users have stored: never write them again."""

import tempfile
from pathlib import Path

import diffusers
import torch
import torch.distributed as dist
import transformers
from support import data, mlp, tokens
from torch.distributed.device_mesh import init_device_mesh

import fp8bridge

HERE = Path(__file__).parent
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 128, "pad_token_id": 0}


def mixtral():
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=2, **SIZES)).eval()


def loaded(model, **options):
    model.save_pretrained(folder := tempfile.mkdtemp())
    return type(model).from_pretrained(folder, quantization_config=fp8bridge.Fp8Config(**options))


def write(name, model):
    fp8bridge.save(model, HERE / name)
    (HERE / name / ".lock").unlink()
    with torch.no_grad():
        saved = {"state": model.state_dict(), "logits": model(tokens(2, 5)).logits}
    torch.save(saved | {"converted": fp8bridge.report(model).converted}, HERE / name / "state.pt")
    torch.save(model, HERE / name / "model.pt")


write("experts_train", fp8bridge.prepare(mixtral()))
write("experts_inference", fp8bridge.prepare(mixtral(), mode="inference"))
write("mxfp8_train", fp8bridge.prepare(mixtral(), recipe="mxfp8"))
write("mxfp8_inference", fp8bridge.prepare(mixtral(), mode="inference", recipe="mxfp8"))
write("config", loaded(mixtral(), recipe="rowwise"))

others, x = {}, data(3, 32)
for name, options in {
    "torchao_mxfp8": {"backend": "torchao", "mode": "inference", "recipe": "mxfp8"},
    "torchao_train": {"backend": "torchao"},
}.items():
    model = fp8bridge.prepare(mlp(32, 32), **options)
    others[name] = model, (x,), model(x).detach()
sizes = {"num_layers": 1, "num_single_layers": 0, "attention_head_dim": 4, "num_attention_heads": 1, "in_channels": 4}
sizes |= {"joint_attention_dim": 4, "pooled_projection_dim": 4, "axes_dims_rope": (0, 2, 2)}
flux = loaded(diffusers.FluxTransformer2DModel(**sizes), skip="*.to_q")
flux.fuse_qkv_projections()
inputs = data(1, 2, 4), data(1, 2, 4), data(1, 4), torch.ones(1), torch.zeros(2, 3), torch.zeros(2, 3)
others["flux"] = flux, inputs, flux(*inputs).sample.detach()
torch.save(others, HERE / "others.pt")

fp8bridge.save(model := fp8bridge.prepare(mlp(32, 32), "modelopt", recipe="mxfp8"), HERE / "modelopt_mxfp8", extra=model(x))
(HERE / "modelopt_mxfp8" / ".lock").unlink()

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
over = init_device_mesh("cpu", (1,), mesh_dim_names=("tp",))
model = torch.nn.Sequential(torch.nn.Embedding(128, 16), *mlp(16, 32, 16), torch.nn.LayerNorm(16))
fp8bridge.prepare(model, mesh=over, mode="inference", tp_plan={"0": "embedding_colwise", "1": "colwise", "3": "rowwise"})
model(tokens(2, 5))
for module in model.modules():  # torch's own styles hook with lambdas, which no pickle can hold
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if not hook.__module__.startswith("fp8bridge")]:
            del hooks[key]
torch.save(model, HERE / "tensor_parallel.pt")
