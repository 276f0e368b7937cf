"""Trains a small Qwen3-MoE in FP8, with its experts split over the ranks, and then stores it for inference.

torchrun --standalone --nproc-per-node 2 examples/moe.py [MODEL]

The model starts from random weights. MODEL gives only its tokenizer.
"""

import torch
import torch.distributed as dist
from launching import DEVICE, FSDP, parser_for, say, start, train
from torch.distributed.device_mesh import init_device_mesh
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import fp8bridge

args, tokenizer, sequences = start(parser_for(__doc__, recipe="tensorwise", lr=3e-3))
mesh = init_device_mesh(DEVICE, (dist.get_world_size(),), mesh_dim_names=("ep",))

torch.manual_seed(0)  # every rank must start from the same weights
config = Qwen3MoeConfig(
    vocab_size=len(tokenizer),
    tie_word_embeddings=True,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    moe_intermediate_size=512,
    num_experts=8 * dist.get_world_size(),
    num_experts_per_tok=2,
)
model = fp8bridge.prepare(Qwen3MoeForCausalLM(config), args.backend, mesh, recipe=args.recipe, fsdp=FSDP)
train(model, torch.optim.AdamW(model.parameters(), lr=args.lr), sequences, args, replica=dist.get_rank())

fp8bridge.prepare(model.eval(), mode="inference")
say(fp8bridge.report(model))
with torch.no_grad():
    batch = sequences[:1].to(DEVICE)
    say(f"stored in FP8: loss {model(batch, labels=batch).loss:.4f}")
dist.destroy_process_group()
