"""Trains a LoRA adapter on a base that is stored in FP8 and sharded with FSDP2.

torchrun --standalone --nproc-per-node 2 examples/lora_fsdp.py [MODEL] [--text FILE] [--output FOLDER]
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
parser.add_argument("--output", type=Path, help="where to save the adapter")
args, _, sequences = start(parser)
mesh = init_device_mesh(DEVICE, (dist.get_world_size(),), mesh_dim_names=("dp_shard",))

torch.manual_seed(0)  # every rank must start from the same adapter
base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))
fp8bridge.prepare(model, args.backend, mesh, mode="inference", recipe=args.recipe, fsdp=FSDP)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=args.lr)
say(fp8bridge.report(model))
train(model, optimizer, sequences, args, replica=dist.get_rank())

if args.output:
    # Merge it into the float model, not into this one: FP8 would round most of a small adapter away.
    adapter = {name: each.full_tensor().cpu() for name, each in model.state_dict().items() if "lora_" in name}
    if dist.get_rank() == 0:
        model.save_pretrained(args.output, state_dict=adapter, save_embedding_layers=False)
    say(f"Saved to {args.output}")
dist.destroy_process_group()
