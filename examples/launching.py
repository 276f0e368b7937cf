"""What the sharded examples share: their ranks, their text, and their training loop."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from rich.progress import Progress
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FSDP = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)} if DEVICE == "cuda" else {}


def parser_for(doc, recipe, lr):
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--backend", default="native")
    parser.add_argument("--recipe", default=recipe)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"), help="UTF-8, to train on")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2, help="sequences per replica")
    parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
    parser.add_argument("--lr", type=float, default=lr)
    return parser


def start(parser):
    """Checks the arguments and joins the ranks. Returns the arguments, the tokenizer, and every window of the text."""
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error(f"start this with torchrun: see examples/{parser.prog} --help")
    if args.steps < 1 or args.batch < 1 or args.length < 2:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    for option in ("output", "checkpoint", "export"):  # now, and not when the training is over
        if (folder := getattr(args, option, None)) and folder.is_file():
            parser.error(f"--{option} must be a folder, and {folder} is a file")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(text, return_tensors="pt").input_ids[0]
    if len(ids) < args.length:
        parser.error(f"{args.text} has {len(ids)} tokens, fewer than --length {args.length}")
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cuda:nccl,cpu:gloo" if DEVICE == "cuda" else "gloo")
    return args, tokenizer, ids.unfold(0, args.length, 1)


def say(*values):
    if dist.get_rank() == 0:
        print(*values, flush=True)


def train(model, optimizer, sequences, args, replica, done=0):
    """Ranks of one replica get the same batches. A batch depends only on its step, so a resumed run goes on alike."""
    with Progress(disable=dist.get_rank() != 0) as progress:
        for step in progress.track(range(done + 1, args.steps + 1), description="Training"):
            draw = torch.Generator().manual_seed(step * dist.get_world_size() + replica)
            batch = sequences[torch.randint(len(sequences), (args.batch,), generator=draw)].to(DEVICE)
            loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total := loss.detach().clone())
            say(f"step {step}: loss {total.item() / dist.get_world_size():.4f}")
