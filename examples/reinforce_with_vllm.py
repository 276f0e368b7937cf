"""Reinforcement learning with FP8 rollouts: vLLM generates, and gets the trainer's weights after each step.

python examples/reinforce_with_vllm.py [MODEL] [--recipe RECIPE] [--steps STEPS]

The reward is the share of digits in a completion. At the end, the running engine is compared with a fresh one.
"""

import argparse
import os
import statistics
import tempfile

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine is in this process, so it can take an iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams

import fp8bridge

PROMPTS = ["The answer is", "In the year", "It costs about", "Chapter"]
SAMPLING = SamplingParams(n=8, max_tokens=6, temperature=1.0, ignore_eos=True)

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--recipe", default="weight_only", help="for vLLM's CPU build, rowwise")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--lr", type=float, default=3e-5)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


def start_engine(model, folder):
    fp8bridge.export(model, folder, tokenizer=AutoTokenizer.from_pretrained(args.model))
    memory = {"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 2**28, "max_model_len": 64}
    # Cached prefixes would outlive the weights that they were computed with.
    return LLM(folder, dtype="bfloat16", enforce_eager=True, enable_prefix_caching=False, seed=0, **memory)


def reinforce(model, optimizer, groups):
    """Takes one step, in which each completion is weighed against the others of its prompt. Returns the mean reward."""
    means = []
    for group in groups:
        rewards = torch.tensor([sum(map(str.isdigit, each.text)) / max(len(each.text), 1) for each in group.outputs])
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6)).to(device)
        ids = torch.tensor([[*group.prompt_token_ids, *each.token_ids] for each in group.outputs], device=device)
        logits = model(ids[:, :-1], logits_to_keep=SAMPLING.max_tokens).logits
        log_probabilities = logits.log_softmax(-1).gather(-1, ids[:, -SAMPLING.max_tokens :, None]).sum((1, 2))
        (-(advantages * log_probabilities).mean()).backward()
        means.append(rewards.mean().item())
    optimizer.step()
    optimizer.zero_grad()
    return statistics.mean(means)


def scores(engine):
    outputs = engine.generate(PROMPTS, SamplingParams(max_tokens=6, temperature=0, logprobs=0), use_tqdm=False)
    return [each.outputs[0].cumulative_logprob for each in outputs]


model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
fp8bridge.prepare(model, recipe=args.recipe)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
with tempfile.TemporaryDirectory() as work:
    engine, rewards = start_engine(model, f"{work}/first"), []
    for step in range(args.steps):
        rewards.append(reinforce(model, optimizer, engine.generate(PROMPTS, SAMPLING, use_tqdm=False)))
        engine.collective_rpc("reload_weights", kwargs={"weights_iterator": fp8bridge.export_tensors(model)})
        print(f"Step {step}: reward {rewards[-1]:.2f}", flush=True)
    synced, fresh = scores(engine), scores(start_engine(model, f"{work}/last"))

print(f"Log-probabilities: {synced} in the running engine, and {fresh} in a fresh one")
if synced != fresh or rewards[-1] <= rewards[0]:
    raise SystemExit("The engines differ, or the reward did not rise.")
