"""Tunes SmolLM2 lightly, and measures how much of that `convert --adapter` keeps, and in how much memory."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import fp8bridge

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (Path(__file__).parents[1] / "examples" / "sample.txt").read_text(encoding="utf-8")
IDS = transformers.AutoTokenizer.from_pretrained(SMOLLM)(TEXT, return_tensors="pt").input_ids[:, :192]
# Both runs import PEFT, so that its code does not count as the conversion's.
CONVERT = """import peft, fp8bridge, sys
fp8bridge.convert(*sys.argv[1:3], adapter=sys.argv[3] or None)
print(open("/proc/self/status").read())"""


def loaded(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


@torch.no_grad()
def measured(model):
    weights = [each.dequantize().flatten() for name, each in model.named_parameters() if name.endswith("proj.weight")]
    return float(model(IDS, labels=IDS).loss), torch.cat(weights)


def peak_megabytes(source, target, adapter=""):
    command, offline = [sys.executable, "-c", CONVERT, source, target, adapter], os.environ | {"HF_HUB_OFFLINE": "1"}
    run = subprocess.run(command, env=offline, capture_output=True, text=True, check=True)
    return int(run.stdout.rpartition("VmHWM:")[2].split()[0]) / 1024


torch.manual_seed(0)
before = measured(base := loaded(SMOLLM))
model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(10):
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
with tempfile.TemporaryDirectory() as root:
    model.save_pretrained(adapter := f"{root}/adapter")
    after = measured(model.merge_and_unload())
    update, shares = after[1] - before[1], []
    size, fall = update.norm() / before[1].norm(), before[0] - after[0]
    print(f"The tuning is {size:.3%} of the weights, and lowers the loss by {fall:.3f}")
    without = peak_megabytes(SMOLLM, f"{root}/fp8")
    plain = measured(loaded(f"{root}/fp8", quantization_config=fp8bridge.Fp8Config()))
    for name, source in {"bf16": SMOLLM, "FP8": f"{root}/fp8"}.items():
        peak = peak_megabytes(source, target := f"{root}/tuned-{name}", adapter)
        tuned = measured(loaded(target, quantization_config=fp8bridge.Fp8Config()))
        of_update = float(((tuned[1] - plain[1]) * update).sum() / update.square().sum())
        shares += [of_update, of_fall := (plain[0] - tuned[0]) / fall]
        print(f"From {name}: {of_update:.0%} of the update, {of_fall:.0%} of the fall, {peak:.0f} MB for {without:.0f}")
sys.exit(min(shares) < 0.95)
