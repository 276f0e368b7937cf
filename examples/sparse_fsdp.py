"""Trains a small Flux-style transformer with 2:4 sparsity and FP8, sharded with FSDP2, under Accelerate.

torchrun --standalone --nproc-per-node 2 examples/sparse_fsdp.py
"""

import argparse

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from diffusers import FluxTransformer2DModel
from torch.distributed.device_mesh import init_device_mesh

import fp8bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()
on_gpus = torch.cuda.is_available()
plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap") if on_gpus else None
accelerator = Accelerator(cpu=not on_gpus, fsdp_plugin=plugin)
if not torch.distributed.is_initialized():
    parser.error("start this with: torchrun --standalone --nproc-per-node 2 examples/sparse_fsdp.py")
mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,), mesh_dim_names=("dp_shard",))

torch.manual_seed(0)
model = FluxTransformer2DModel(
    in_channels=16,
    num_layers=2,
    num_single_layers=2,
    attention_head_dim=16,
    num_attention_heads=2,
    joint_attention_dim=32,
    pooled_projection_dim=32,
    axes_dims_rope=(4, 4, 8),
)
# In place of encoded images, captions, and the positions of both.
latents, prompts, pooled = torch.randn(4, 16, 16), torch.randn(4, 8, 32), torch.randn(4, 32)
positions = torch.rand(16, 3), torch.zeros(8, 3)
torch.manual_seed(1 + accelerator.process_index)


def noisy_batch():
    noise, time = torch.randn_like(latents), torch.rand(len(latents))
    return (latents.lerp(noise, time[:, None, None]), prompts, pooled, time, *positions), noise - latents


# Accelerate does FSDP only on GPUs. On CPU ranks prepare does it.
calibration = (noisy_batch()[0] for _ in range(4))
fp8bridge.prepare(model, "modelopt", mesh, sparsity="2:4", calibration=calibration, fsdp=not on_gpus)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
if on_gpus:
    model, optimizer = accelerator.prepare(model, optimizer)

for step in range(1, args.steps + 1):
    inputs, velocity = noisy_batch()
    predicted = model(*(each.to(accelerator.device) for each in inputs)).sample
    loss = torch.nn.functional.mse_loss(predicted, velocity.to(accelerator.device))
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {accelerator.reduce(loss.detach(), 'mean').item():.4f}")
accelerator.print(fp8bridge.report(model))
accelerator.end_training()
