"""Trains a language model in FP8 with tensor parallelism inside FSDP2.

torchrun --standalone --nproc-per-node 6 examples/train_2d.py [MODEL] [--tp 3]

--tp must divide the model's key-value heads, of which SmolLM2-135M has 3.
"""

import torch
import torch.distributed as dist
from launching import DEVICE, FSDP, parser_for, say, start, train
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

import fp8bridge

parser = parser_for(__doc__, recipe="tensorwise", lr=1e-4)
parser.add_argument("--tp", type=int, default=3, help="ranks that split each layer")
args, _, sequences = start(parser)
if args.tp < 1 or dist.get_world_size() % args.tp:
    parser.error(f"--tp must divide the {dist.get_world_size()} ranks")
mesh = init_device_mesh(DEVICE, (dist.get_world_size() // args.tp, args.tp), mesh_dim_names=("dp_shard", "tp"))

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
fp8bridge.prepare(model, args.backend, mesh, recipe=args.recipe, fsdp=FSDP)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
say(fp8bridge.report(model))
train(model, optimizer, sequences, args, replica=mesh["dp_shard"].get_local_rank())
dist.destroy_process_group()
