"""An ordinary Accelerate script with Transformer Engine, TP and FSDP2. The last import is all that it adds.

torchrun --standalone --nproc-per-node 4 examples/te_accelerate_tp.py MODEL [--tp 2]

It needs GPUs with FP8, and a model whose key-value heads divide by --tp.
"""

import argparse
import os
from pathlib import Path

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.utils import TERecipeKwargs
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8bridge.auto  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a hub name or a folder")
parser.add_argument("--tp", type=int, default=2)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()
ranks = int(os.environ.get("WORLD_SIZE", 1))
if args.tp < 2 or ranks % args.tp or ranks == args.tp:
    parser.error("start this with torchrun, on a multiple of --tp ranks: at least two replicas of at least two ranks")

accelerator = Accelerator(
    mixed_precision="fp8",
    kwargs_handlers=[TERecipeKwargs(fp8_format="HYBRID", amax_history_len=32, amax_compute_algo="max")],
    parallelism_config=ParallelismConfig(dp_shard_size=ranks // args.tp, tp_size=args.tp),
    fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap"),
)
mesh = accelerator.torch_device_mesh
model = AutoModelForCausalLM.from_pretrained(args.model, tp_plan="auto", tp_size=args.tp, device_mesh=mesh).train()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=args.lr))

text = Path(__file__).with_name("sample.txt").read_text(encoding="utf-8")
sequences = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0].unfold(0, 32, 1)
draw = torch.Generator().manual_seed(mesh["dp_shard"].get_local_rank())  # the ranks of one replica share their data
for step in range(1, args.steps + 1):
    batch = sequences[torch.randint(len(sequences), (2,), generator=draw)].to(accelerator.device)
    loss = model(batch, labels=batch, use_cache=False).loss
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.4f}")
accelerator.end_training()
