"""Fine-tunes a language model in FP8, sharded with FSDP2 over GPUs or CPU ranks.

torchrun --standalone --nproc-per-node 2 examples/finetune_fsdp.py [MODEL] [--text FILE] [--output FOLDER]
"""

from pathlib import Path

import torch
import torch.distributed as dist
from launching import DEVICE, FSDP, parser_for, say, start, train
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

import fp8bridge

parser = parser_for(__doc__, recipe="tensorwise", lr=1e-4)
parser.add_argument("--output", type=Path, help="where to save the fine-tuned float model")
args, tokenizer, sequences = start(parser)
mesh = init_device_mesh(DEVICE, (dist.get_world_size(),), mesh_dim_names=("dp_shard",))

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
fp8bridge.prepare(model, args.backend, mesh, recipe=args.recipe, fsdp=FSDP)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)  # after prepare: sharding replaces the parameters
say(fp8bridge.report(model))
train(model, optimizer, sequences, args, replica=dist.get_rank())

if args.output:
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        whole = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        whole.load_state_dict(state)
        whole.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    say(f"Saved to {args.output}")
dist.destroy_process_group()
