"""Wrote this folder, at commit 3ae5d90. The files stand for what users have stored: never write them again."""

from pathlib import Path

import peft
import torch
from torch import nn

import fp8bridge

HERE = Path(__file__).parent


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))


x = torch.randn(3, 16, generator=torch.Generator().manual_seed(0))
trained, stored = fp8bridge.prepare(mlp()), fp8bridge.prepare(mlp(), mode="inference")
config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
merged = peft.inject_adapter_in_model(config, fp8bridge.prepare(mlp(), mode="inference"))
merged[0].merge()
with torch.no_grad():
    models = {"trained": trained, "stored": stored, "merged": merged}
    torch.save({name: (each, each(x)) for name, each in models.items()}, HERE / "models.pt")
fp8bridge.save(stored, HERE / "without_stored_weights", stored_weights=False)
fp8bridge.export(stored, HERE / "both")
fp8bridge.export(stored, HERE / "export")
fp8bridge.save(fp8bridge.prepare(mlp(1), mode="inference"), HERE / "both", extra="the checkpoint")
