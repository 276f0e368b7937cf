"""Has diffusers read our ComfyUI file of a Flux at its real width, the only one that its reader takes unchanged."""

import sys
import tempfile

import torch
from diffusers import FluxTransformer2DModel

import fp8bridge

torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.bfloat16)
model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
fp8bridge.prepare(model, mode="inference", recipe="mxfp8")
with tempfile.TemporaryDirectory() as folder:
    fp8bridge.export(model, file := f"{folder}/flux.safetensors")
    model.save_config(folder)
    options = {"quantization_config": fp8bridge.Fp8Config(recipe="mxfp8"), "torch_dtype": torch.bfloat16}
    back = FluxTransformer2DModel.from_single_file(file, config=folder, **options)
image, text, pooled, step = torch.randn(1, 4, 64), torch.randn(1, 3, 4096), torch.randn(1, 768), torch.tensor([0.5])
inputs = image, text, pooled, step, torch.zeros(4, 3), torch.zeros(3, 3), torch.tensor([3.5])
got, want = (each(*inputs).sample.float() for each in (back, model))
print(f"Read back by diffusers, the outputs are {(got - want).norm() / want.norm():.3g} from the exported model's")
sys.exit(not got.equal(want))
