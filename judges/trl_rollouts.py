"""Trains with TRL's GRPOTrainer beside an FP8 engine, and then asks that engine. It runs in vLLM's environment.

    python judges/trl_rollouts.py full|lora

After the last sync, the engine must give the log-probabilities of a fresh one on a fresh export.
"""

import json
import os
import subprocess
import sys
import tempfile

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1"}

import datasets
import torch
import transformers
import trl
import vllm

import fp8bridge
import fp8bridge.auto

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def log_probabilities(engine):
    (answer,) = engine.generate(
        {"prompt_token_ids": list(range(100, 116))}, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0)
    )
    return [next(iter(each.values())).logprob for each in answer.prompt_logprobs[1:]]


def train(folder, with_lora):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, num_hidden_layers=2, dtype=torch.bfloat16)
    fp8bridge.export(model, f"{folder}/policy", recipe="rowwise")
    config = fp8bridge.Fp8Config(mode="inference" if with_lora else "train", recipe="rowwise")
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/policy", quantization_config=config)
    engine = {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": 64,
        "vllm_gpu_memory_utilization": 0.1,
    }
    sizes = {"max_steps": 2, "num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 8}
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    trainer = trl.GRPOTrainer(
        model,
        lambda completions, **unused: [float(len(each)) for each in completions],
        trl.GRPOConfig(f"{folder}/run", learning_rate=1e-3, **engine, **sizes, **quiet),
        datasets.Dataset.from_list([{"prompt": "The answer is"}] * 4),
        peft_config=peft.LoraConfig(target_modules="all-linear") if with_lora else None,
    )
    first = log_probabilities(trainer.vllm_generation.llm)
    trainer.train()
    trainer.vllm_generation.sync_weights()
    fp8bridge.export(trainer.model, f"{folder}/tuned")
    return first, log_probabilities(trainer.vllm_generation.llm)


if __name__ == "__main__":
    if sys.argv[1] == "fresh":
        fresh = vllm.LLM(sys.argv[2], max_model_len=64, distributed_executor_backend="uni", gpu_memory_utilization=0.1)
        with open(f"{sys.argv[2]}/fresh.json", "w") as file:
            json.dump(log_probabilities(fresh), file)
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        environment = dict(os.environ)  # TRL sets the ranks' variables
        first, synced = train(folder, with_lora=sys.argv[1] == "lora")
        subprocess.run([sys.executable, __file__, "fresh", f"{folder}/tuned"], env=environment, check=True)
        with open(f"{folder}/tuned/fresh.json") as file:
            fresh = torch.tensor(json.load(file))
    moved, off = (float((torch.tensor(each) - fresh).abs().max()) for each in (first, synced))
    print(f"TRL {trl.__version__}: a log-probability has moved by {moved:.3f}, and the engine is {off:.3g} off")
    sys.exit(not off < moved / 100)
