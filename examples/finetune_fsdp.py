"""Fine-tunes a language model in FP8, sharded with FSDP2 over GPUs or CPU ranks. It can resume, and export.

torchrun --standalone --nproc-per-node 2 examples/finetune_fsdp.py [MODEL] [--checkpoint FOLDER] [--export FOLDER]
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
parser.add_argument("--checkpoint", type=Path, help="resumed from if it is there, on any number of ranks, and saved to")
parser.add_argument("--export", type=Path, help="where to write the FP8 model for transformers and vLLM")
parser.add_argument("--output", type=Path, help="where to save the fine-tuned float model")
args, tokenizer, sequences = start(parser)
mesh = init_device_mesh(DEVICE, (dist.get_world_size(),), mesh_dim_names=("dp_shard",))

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
fp8bridge.prepare(model, args.backend, mesh, recipe=args.recipe, fsdp=FSDP)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)  # after prepare: sharding replaces the parameters
say(fp8bridge.report(model))

done = 0
if args.checkpoint and (args.checkpoint / "fp8bridge.json").exists():
    done = fp8bridge.load(model, args.checkpoint, optimizer=optimizer)["step"]
    say(f"Resumed after step {done}")
train(model, optimizer, sequences, args, replica=dist.get_rank(), done=done)
if args.checkpoint:
    fp8bridge.save(model, args.checkpoint, optimizer=optimizer, extra={"step": max(done, args.steps)})

if args.export:
    fp8bridge.export(model, args.export, tokenizer=tokenizer)
    say(f"Exported to {args.export}")
if args.output:
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        whole = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        whole.load_state_dict(state)
        whole.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    say(f"Saved to {args.output}")
dist.destroy_process_group()
