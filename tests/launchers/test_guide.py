"""The guide's script, started by the real launcher with each of the guide's config files."""

import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest
import yaml
from published_files import pretrained
from support import ROOT, python_path

PAGE = (ROOT / "docs" / "guides" / "accelerate-and-deepspeed.md").read_text(encoding="utf-8")
CONFIGS = dict(re.findall(r"```yaml\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
# Accelerate offers FSDP only to GPUs, and DeepSpeed would spend minutes on building its shared-memory collectives.
ON_CPU_RANKS = """
import os, accelerated, accelerate, torch.distributed
torch.distributed.init_process_group("gloo")
if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
    accelerated.deepspeed()
else:
    os.environ["ACCELERATE_USE_CPU"] = "true"
    accelerated.reset(pose_as_gpus="FSDP_VERSION" in os.environ)
"""
CPU_ARGUMENTS = 'use_cpu=True, accelerator_config={"use_configured_state": "FSDP_VERSION" in os.environ}, report_to'


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


WITH_DEEPSPEED = [pytest.mark.launchers, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=WITH_DEEPSPEED if "zero" in name else pytest.mark.sweep) for name in CONFIGS]
)
def test_the_guides_script(name, tiny_model, tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    script = re.sub(r'name = ".*"', f"name = {str(tiny_model)!r}", script).replace("report_to", CPU_ARGUMENTS)
    (tmp_path / "train.py").write_text(ON_CPU_RANKS + script)
    (tmp_path / name).write_text(yaml.safe_dump(yaml.safe_load(CONFIGS[name]) | {"main_process_port": free_port()}))
    path = python_path(ROOT / "tests" / "helpers", ROOT / "benchmarks")
    command = ["-m", "accelerate.commands.launch", "--config_file", name, "-m", "fp8bridge", "run", "train.py"]
    environment = os.environ | {"PYTHONPATH": path, "DS_ACCELERATOR": "cpu"}
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "13 layers in FP8" in done.stdout, done.stdout[-2000:] + done.stderr[-6000:]
    sign = {"fp8.yaml": "whole", "fsdp2.yaml": "gathered as fp8", "zero3.yaml": "partitioned by ZeRO-3"}[name]
    assert sign in " ".join(done.stdout.split())
    before, after = (pretrained(each).model.layers[1].mlp.up_proj.weight for each in (tiny_model, tmp_path / "tuned"))
    assert 1e-4 < (after - before).abs().median() < 1e-3, "about the learning rate, at each step"
