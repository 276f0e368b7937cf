"""Quantization-aware training of a small SD-style UNet with ModelOpt, under Accelerate.

python examples/qat_diffusion.py, or on several GPUs: accelerate launch examples/qat_diffusion.py
"""

import argparse

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DConditionModel

import fp8bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50)
args = parser.parse_args()
accelerator, scheduler = Accelerator(), DDPMScheduler()

torch.manual_seed(0)
model = UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(32, 64),
    layers_per_block=1,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    cross_attention_dim=32,
    use_linear_projection=True,
)
latents, prompts = torch.randn(4, 4, 8, 8), torch.randn(4, 7, 32)  # in place of encoded images and captions
torch.manual_seed(1 + accelerator.process_index)


def noisy_batch():
    noise, timesteps = torch.randn_like(latents), torch.randint(1000, (len(latents),))
    return (scheduler.add_noise(latents, noise, timesteps), timesteps, prompts), noise


fp8bridge.prepare(model, "modelopt", calibration=(noisy_batch()[0] for _ in range(4)))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
accelerator.print(fp8bridge.report(accelerator.unwrap_model(model)))

for step in range(1, args.steps + 1):
    inputs, noise = noisy_batch()
    predicted = model(*(each.to(accelerator.device) for each in inputs)).sample
    loss = torch.nn.functional.mse_loss(predicted, noise.to(accelerator.device))
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.4f}")
accelerator.end_training()
