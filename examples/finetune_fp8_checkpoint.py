"""Trains a LoRA adapter on a model that was published in FP8, sharded with FSDP2, and exports the result.

torchrun --standalone --nproc-per-node 2 examples/finetune_fp8_checkpoint.py [MODEL] [--text FILE] [--output FOLDER]

MODEL may be in any FP8 format that fp8bridge reads. A float one is quantized as it loads. For the export, choose
a --recipe that the file does not have.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from launching import DEVICE, FSDP, parser_for, say, start, train
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

import fp8bridge

parser = parser_for(__doc__, recipe="rowwise", lr=1e-3)
parser.add_argument("--output", type=Path, default=Path("finetuned"), help="gets the folders adapter and export")
args, _, sequences = start(parser)
mesh = init_device_mesh(DEVICE, (dist.get_world_size(),), mesh_dim_names=("dp_shard",))


def load(**options):
    config = fp8bridge.Fp8Config(args.backend, **options)
    return AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config, dtype=torch.float32)


@torch.no_grad()
def perplexity(model):
    batch = sequences[:: args.length][:8].to(next(model.parameters()).device)
    return model.eval()(batch, labels=batch).loss.exp().item()


base = load()  # with the file's own codes and scales
torch.manual_seed(0)  # every rank must start from the same adapter
model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
fp8bridge.prepare(model, mesh=mesh, fsdp=FSDP)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=args.lr)
say(fp8bridge.report(model))
before = perplexity(model)
train(model.train(), optimizer, sequences, args, replica=dist.get_rank())
say(f"Perplexity: {before:.2f} at the start, and {perplexity(model):.2f} with the adapter")

model.reshard()
adapter = {name: each.full_tensor().cpu() for name, each in model.state_dict().items() if "lora_" in name}
is_leader = dist.get_rank() == 0
dist.destroy_process_group()
if is_leader:
    model.save_pretrained(args.output / "adapter", state_dict=adapter, save_embedding_layers=False)
    # The merge needs float weights. With the file's own kind of scales, FP8 would round much of the adapter away.
    merged = PeftModel.from_pretrained(
        load(mode="train"), args.output / "adapter", torch_device="cpu"
    ).merge_and_unload()
    fp8bridge.prepare(merged, mode="inference", recipe=args.recipe)
    fp8bridge.export(merged, args.output / "export", "fp8" if args.recipe == "blockwise" else "compressed-tensors")
    print(f"Exported to {args.output / 'export'}, with a perplexity of {perplexity(merged):.2f}")
