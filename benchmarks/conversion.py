"""The time and the peak anonymous memory of `convert`, on generated folders of a Qwen3-MoE, against copying them.

Each run is a process of its own, starts with the source out of the page cache, and ends with its files on the disk.
With llm-compressor installed, its model-free conversion runs too.
"""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from timing import machine
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

LAYER_GB = 1.25
IGNORED = ["lm_head", "re:.*embed_tokens", "re:.*mlp.gate$"]
WAYS = {
    "copy": ("import shutil", "shutil.copytree(source, target)"),
    "fp8bridge": ("import fp8bridge, transformers.modeling_utils", "fp8bridge.convert(source, target)"),
    "llm-compressor": (
        "from llmcompressor import model_free_ptq",
        f"model_free_ptq(source, target, scheme='FP8_DYNAMIC', ignore={IGNORED}, device='cpu')",
    ),
}
PROGRAM = """
import os, sys, time
source, target, result = sys.argv[1:]
{}
start = time.perf_counter()
{}
os.sync()
open(result, "w").write(str(time.perf_counter() - start))
"""


def generate(folder, layers):
    """The layers of Qwen3-30B-A3B, a file each."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "head_dim": 128}
    config = Qwen3MoeConfig(**sizes, num_hidden_layers=layers, vocab_size=65536, dtype="bfloat16")
    config.architectures = ["Qwen3MoeForCausalLM"]
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shards = {}
    for name, each in model.state_dict().items():
        shard = shards.setdefault(name.split(".")[2] if ".layers." in name else "ends", {})
        stack, _, leaf = name.rpartition(".")
        if not stack.endswith("experts"):
            shard[name] = each.shape
        for part in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(leaf, ()):
            shape = (2048, 768) if part == "down_proj" else (768, 2048)
            shard |= {f"{stack}.{expert}.{part}.weight": torch.Size(shape) for expert in range(128)}
    values, places = (torch.randn(65536 * 2048) * 0.02).bfloat16(), {}
    for name, shapes in shards.items():
        tensors = {key: values[: shape.numel()].roll(len(places) + 1).view(shape) for key, shape in shapes.items()}
        save_file(tensors, folder / f"model-{name}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"model-{name}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def anonymous_gb(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / 1e9


def run(way, source, root, is_cached):
    """Seconds without and with the start of Python and its imports, and the peak memory."""
    os.sync()
    for path in source.iterdir():
        with path.open("rb") as file:
            while is_cached and file.read(2**26):
                pass
            if not is_cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    command = [sys.executable, "-c", PROGRAM.format(*WAYS[way]), source, root / "target", root / "seconds"]
    start, peak = time.perf_counter(), 0
    with (root / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        while process.poll() is None:
            peak = max(peak, anonymous_gb(process.pid))
            time.sleep(0.01)
    whole = time.perf_counter() - start
    if process.returncode:
        sys.exit((root / "log").read_text())
    shutil.rmtree(root / "target")
    return float((root / "seconds").read_text()), whole, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[3, 6], help=f"of {LAYER_GB} GB each")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cached", action="store_true", help="start with the source in the page cache")
    given = parser.parse_args()
    ways = [way for way in WAYS if way != "llm-compressor" or importlib.util.find_spec("llmcompressor")]
    print(machine())
    print("| Folder | Program | Seconds | Against a copy | With Python's start | Peak anonymous memory |")
    for layers in given.layers:
        with tempfile.TemporaryDirectory() as name:
            generate(source := Path(name, "source"), layers)
            size = sum(path.stat().st_size for path in source.iterdir()) / 1e9
            rounds = [{way: run(way, source, Path(name), given.cached) for way in ways} for _ in range(given.rounds)]
        for way in ways:
            seconds = statistics.median(each[way][0] for each in rounds)
            ratios = [statistics.median(each[way][i] / each["copy"][i] for each in rounds) for i in (0, 1)]
            peak = max(each[way][2] for each in rounds)
            print(f"| {size:.1f} GB | {way} | {seconds:.1f} | {ratios[0]:.1f}x | {ratios[1]:.1f}x | {peak:.2f} GB |")


if __name__ == "__main__":
    main()
