"""How commit 38e4e70 wrote this folder. It is a record: running it on later code would defeat the tests."""

import sys
from pathlib import Path

import te_stand_in
import torch
import torch.distributed as dist
import transformers
from support import data, mlp, tokens
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import fp8bridge

folder = Path(sys.argv[1])
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
sizes |= {"num_key_value_heads": 2, "vocab_size": 128, "pad_token_id": 0}
builders = {
    "mixtral": lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=2, **sizes)),
    "classifier": lambda: transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**sizes)),
}
for name, build in builders.items():
    for mode in ("train", "inference"):
        torch.manual_seed(0)
        model = fp8bridge.prepare(build().eval(), mode=mode)
        fp8bridge.save(model, folder / f"{name}_{mode}")
        (folder / f"{name}_{mode}" / ".lock").unlink(missing_ok=True)
        with torch.no_grad():
            saved = {"state": model.state_dict(), "logits": model(tokens(2, 5)).logits}
        torch.save(saved | {"converted": fp8bridge.report(model).converted}, folder / f"{name}_{mode}" / "state.pt")
        torch.save(model, folder / f"{name}_{mode}" / "model.pt")

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
over, hooked = init_device_mesh("cpu", (1,), mesh_dim_names=("tp",)), {}
for mode in ("train", "inference"):
    model = nn.Sequential(nn.Embedding(128, 16), *mlp(16, 32, 16), nn.LayerNorm(16))
    plan = {"0": "embedding_colwise", "1": "colwise", "3": "rowwise"}
    fp8bridge.prepare(model, mesh=over, mode=mode, tp_plan=plan)
    model(tokens(2, 5))
    for module in model.modules():  # torch's own styles hook with lambdas, which no pickle can hold
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if not hook.__module__.startswith("fp8bridge")]:
                del hooks[key]
    hooked[f"tp-{mode}"] = model
model = fp8bridge.prepare(mlp(16, 16), mesh=over, mode="inference")
hooked["load-hook"] = model, model(data(3, 16)).detach()
model = mlp(16, 16)
comparison = fp8bridge.compare(fp8bridge.prepare(mlp(16, 16)), model, data(3, 16))
hooked["results"] = fp8bridge.report(fp8bridge.prepare(model)), comparison
torch.save(hooked, folder / "hooks.pt")

te_stand_in.install()
from transformer_engine.common.recipe import DelayedScaling  # noqa: E402

engines = {}
for name, recipe in (("tensorwise", "tensorwise"), ("delayed", DelayedScaling(amax_history_len=4))):
    model = fp8bridge.prepare(mlp(16, 32, 16), "te", recipe=recipe, fallback=False)
    model(data(16, 16) * 3).sum().backward()
    model.zero_grad()
    engines[name] = model
torch.save(engines, folder / "te_models.pt")
torch.save({name: model(data(16, 16)).detach() for name, model in engines.items()}, folder / "te_outputs.pt")
