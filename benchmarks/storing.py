"""What it costs to store a float release, against the last commit that always took the nearest code.

Each version runs in a process of its own, which is this file, and the two take turns.
"""

import contextlib
import copy
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from timing import DEVICE, paired, speedup

import fp8bridge

ROOT = Path(__file__).parents[1]
BASELINE = "3ae5d90"


def llama(hidden, inner, layers):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 1024}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=hidden // 64))


def _serve():
    """Each line names a folder, a recipe and a way. It answers once that is done."""
    from transformers import LlamaForCausalLM

    @functools.cache
    def models(folder, recipe):
        floats = LlamaForCausalLM.from_pretrained(folder, device_map=DEVICE)
        return floats, fp8bridge.prepare(copy.deepcopy(floats), mode="inference", recipe=recipe)

    for line in sys.stdin:
        folder, recipe, way = line.rstrip("\n").split("\t")
        floats, stored = models(folder, recipe)
        if way == "copy":  # prepare replaces the parameters, so the copy can share them
            fresh = copy.deepcopy(floats, {id(each): each for each in floats.parameters()})
        elif way == "prepare":
            fp8bridge.prepare(fresh, mode="inference", recipe=recipe)
        elif way == "load":
            fp8bridge.load(stored, folder)
        else:
            config = fp8bridge.Fp8Config(recipe=recipe)
            LlamaForCausalLM.from_pretrained(folder, quantization_config=config, device_map=DEVICE)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        print(flush=True)


def _checked_out(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    folder.mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    for built in (ROOT / "fp8bridge" / "kernels").glob("*.so"):
        shutil.copy(built, folder / "fp8bridge" / "kernels")
    return folder


def _worker(source):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # Weights get fresh pages, as in a first load. Else glibc reuses freed ones in one process and not in the other.
    env = os.environ | {"PYTHONPATH": str(source), "MALLOC_MMAP_THRESHOLD_": str(2**18)}
    return subprocess.Popen([sys.executable, __file__], env=env, text=True, **pipes)


def _ask(worker, *words):
    print(*words, sep="\t", file=worker.stdin, flush=True)
    if not worker.stdout.readline():
        raise RuntimeError(f"The process that stores the model has died, at {words}.")


def _step(worker, folder, recipe, way):
    """`prepare` gets a fresh model for each sample, which at these sizes is a single call."""
    step = functools.partial(_ask, worker, folder, recipe, way)
    step.set_up = functools.partial(_ask, worker, folder, recipe, "copy")
    return step


def storing(quick):
    yield (
        "Storing a bf16 release",
        ("layers" + " " * 12, "recipe     ", "way      ", "seconds", f"time over {BASELINE}'s"),
    )
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        sources = {"now": ROOT, "before": ROOT if quick else _checked_out(BASELINE, Path(root, "before"))}
        workers = {name: stack.enter_context(_worker(source)) for name, source in sources.items()}
        for hidden, inner, layers in [(64, 64, 1)] if quick else [(576, 1536, 30), (2048, 8192, 2)]:
            llama(hidden, inner, layers).bfloat16().save_pretrained(folder := Path(root, str(hidden)))
            for recipe in ("weight_only",) if quick else ("weight_only", "blockwise", "mxfp8"):
                for way in ("load",) if quick else ("prepare", "Fp8Config", "load"):
                    steps = {name: _step(worker, folder, recipe, way) for name, worker in workers.items()}
                    samples = paired(steps, 1 if quick else 11)
                    seconds = f"{statistics.median(samples['now']):.2f}"
                    yield f"{layers} of {hidden} x {inner}", recipe, way, seconds, speedup(samples, "before", "now")


SUITES = {"storing": storing}

if __name__ == "__main__":
    _serve()
