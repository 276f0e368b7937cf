"""Makes an image with a diffusers pipeline whose denoiser is stored in FP8 as it loads.

python examples/diffusion_inference.py PIPELINE [--prompt TEXT] [--offload] [--output FILE]
"""

import argparse
import inspect
from pathlib import Path

import torch
from diffusers import DiffusionPipeline, PipelineQuantizationConfig

import fp8bridge

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("pipeline", help="a hub name or a folder, float or FP8")
parser.add_argument("--prompt", default="A bridge of eight arches at dawn")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--recipe", default=None, help="by default, inputs stay float")
parser.add_argument("--offload", action="store_true", help="keep only one block at a time on the GPU")
parser.add_argument("--output", type=Path, default=Path("image.png"))
args = parser.parse_args()
if args.steps < 1 or not args.output.parent.is_dir():
    parser.error("--steps must be at least 1, and --output must be in a folder that exists")

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
name = "transformer" if "transformer" in DiffusionPipeline.load_config(args.pipeline) else "unet"
config = PipelineQuantizationConfig(quant_mapping={name: fp8bridge.Fp8Config(recipe=args.recipe)})
dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
pipeline = DiffusionPipeline.from_pretrained(args.pipeline, quantization_config=config, torch_dtype=dtype)
denoiser = getattr(pipeline, name)
print(fp8bridge.report(denoiser))
print(f"The {name} takes {denoiser.get_memory_footprint() / 2**20:.1f} MiB")

if args.offload:
    denoiser.enable_group_offload(device, num_blocks_per_group=1)
pipeline.to(device)
prompt = {"prompt": args.prompt} if "prompt" in inspect.signature(pipeline).parameters else {}
image = pipeline(**prompt, num_inference_steps=args.steps, generator=torch.Generator().manual_seed(0)).images[0]
image.save(args.output)
print(f"Saved to {args.output}")
