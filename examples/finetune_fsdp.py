"""Fine-tunes a language model in FP8, sharded with FSDP2 over GPUs or CPU ranks.

torchrun --standalone --nproc-per-node 2 examples/finetune_fsdp.py [MODEL] [--text FILE] [--output FOLDER]
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from rich.progress import Progress
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8bridge


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--backend", default="native")
    parser.add_argument("--recipe", default="tensorwise")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"), help="UTF-8, to train on")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2, help="sequences per rank")
    parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--output", type=Path, help="where to save the fine-tuned float model")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with: torchrun --standalone --nproc-per-node 2 examples/finetune_fsdp.py")
    if args.steps < 1 or args.batch < 1 or args.length < 2:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    if args.output and args.output.is_file():
        parser.error(f"--output must be a folder, and {args.output} is a file")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(text, return_tensors="pt").input_ids[0]
    if len(ids) < args.length:
        parser.error(f"{args.text} has {len(ids)} tokens, fewer than --length {args.length}")
    return args, tokenizer, ids.unfold(0, args.length, 1)


def main():
    args, tokenizer, sequences = parse()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),), mesh_dim_names=("dp_shard",))
    leader = dist.get_rank() == 0

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)} if device == "cuda" else {}
    fp8bridge.prepare(model, args.backend, mesh, recipe=args.recipe, fsdp=options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)  # after prepare: sharding replaces the parameters
    if leader:
        print(fp8bridge.report(model), end="\n\n")

    draw = torch.Generator().manual_seed(dist.get_rank())
    with Progress(disable=not leader) as progress:
        for step in progress.track(range(1, args.steps + 1), description="Fine-tuning"):
            batch = sequences[torch.randint(len(sequences), (args.batch,), generator=draw)].to(device)
            loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total := loss.detach().clone())
            if leader:
                print(f"step {step}: loss {total.item() / dist.get_world_size():.4f}", flush=True)

    if args.output:
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if leader:
            whole = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
            whole.load_state_dict(state)
            whole.save_pretrained(args.output)
            tokenizer.save_pretrained(args.output)
            print(f"Saved to {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
