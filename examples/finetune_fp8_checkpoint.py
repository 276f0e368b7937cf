"""Trains a LoRA adapter on a model that was published in FP8, sharded with FSDP2, and exports the result.

torchrun --standalone --nproc-per-node 2 examples/finetune_fp8_checkpoint.py [MODEL] [--text FILE] [--output FOLDER]

MODEL may be in any FP8 format that fp8bridge reads. A float one is quantized as it loads.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from launching import DEVICE, FSDP, parser_for, say, start, train
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

import fp8bridge

parser = parser_for(__doc__, recipe="weight_only", lr=1e-3)
parser.add_argument("--output", type=Path, default=Path("finetuned"), help="gets the folders adapter and export")
parser.add_argument("--format", help="compressed-tensors or fp8. By default, the one that serves the model whole")
args, _, sequences = start(parser)
mesh = init_device_mesh(DEVICE, (dist.get_world_size(),), mesh_dim_names=("dp_shard",))


@torch.no_grad()
def perplexity(model):
    batch = sequences[:: args.length][:8].to(next(model.parameters()).device)
    return model.eval()(batch, labels=batch).loss.exp().item()


config = fp8bridge.Fp8Config(args.backend, recipe=args.recipe)  # by default, with the file's own codes and scales
base = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config, dtype=torch.float32)
fp8bridge.prepare(base, mesh=mesh, fsdp=FSDP)
model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=args.lr)
say(fp8bridge.report(model))
before = perplexity(model)
train(model.train(), optimizer, sequences, args, replica=dist.get_rank())
say(f"Perplexity: {before:.2f} at the start, and {perplexity(model):.2f} with the adapter")

if dist.get_rank() == 0:  # an adapter that comes after the sharding is whole on each rank
    model.save_pretrained(args.output / "adapter", save_embedding_layers=False)
merged = model.merge_and_unload()
fp8bridge.export(merged, args.output / "export", args.format)
say(f"Exported to {args.output / 'export'}, with a perplexity of {perplexity(merged):.2f}")
dist.destroy_process_group()
