"""`fp8bridge doctor` and `fp8bridge run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp8bridge import patches
from fp8bridge.cli import doctor
from fp8bridge.kernels import compiled

COMMAND = Path(sys.executable).with_name("fp8bridge")
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torchao", "modelopt", "accelerate", "peft", "transformers", "matplotlib"]))
import pytest, torch, fp8bridge
from fp8bridge import cli
for backend in ("torchao", "modelopt", "te"):
    with pytest.raises(fp8bridge.Error, match=rf"fp8bridge\\[{backend}\\]"):
        fp8bridge.prepare(torch.nn.Linear(16, 16), backend)
for mode in ("train", "inference"):
    model, x = fp8bridge.prepare(torch.nn.Linear(16, 16), mode=mode), torch.ones(2, 16, requires_grad=True)
    model(x).sum().backward()
    assert x.grad.any()
sys.argv[1:] = ["doctor"]
sys.exit(cli.main())
"""


def run(*command, cwd=None, **env):
    return subprocess.run(list(map(str, command)), cwd=cwd, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.sweep
def test_doctor_reports_a_broken_package_as_a_finding(tmp_path):
    for name in ("peft", "modelopt", "diffusers"):
        (tmp_path / f"{name}.py").write_text("print('noise'); raise OSError('libcudart.so is missing')")
    result = run(
        sys.executable, "-m", "fp8bridge", "--json", PYTHONPATH=str(tmp_path), FP8BRIDGE_DISABLE="torchao-ties"
    )
    findings = json.loads(result.stdout)
    packages, cures = ({each["name"]: each for each in findings[key]} for key in ("packages", "patches"))
    assert (
        result.returncode == 0
        and findings["devices"][-1]["differences"] == []
        and cures.keys() == patches.REGISTRY.keys()
    )
    assert "libcudart.so" in packages["peft"]["problem"] and packages["torch"]["tested"] and findings["stack"]
    states = [
        cures[name]["state"] for name in ("torchao-tensor-ops", "torchao-double-cast", "peft-lora", "torchao-ties")
    ]
    assert states == ["active", "not needed", "cannot apply", "disabled"]


@pytest.mark.sweep
def test_with_no_extra_doctor_and_the_native_backend_work():
    result = run(sys.executable, "-c", WITHOUT_EXTRAS)
    assert result.returncode == 0, result.stderr
    assert "they match the reference" in result.stdout and "package absent" in result.stdout


def test_doctor_fails_when_a_kernel_is_wrong(monkeypatch, capsys):
    right = compiled.C.plan
    monkeypatch.setattr(compiled.C, "plan", lambda *args: lambda *operands: right(*args)(*operands) * 1.02)
    monkeypatch.setattr(patches, "patch", lambda: None)
    monkeypatch.setattr(patches, "import_failure", lambda module: None)
    assert doctor.main(False) == 1 and "is off by 2.0e-02" in capsys.readouterr().out


@pytest.mark.gpu
def test_doctor_finds_nothing_wrong_on_a_gpu():
    assert doctor.self_check.differences(torch.device("cuda")) == []


PLAIN = "import sys; print(__name__, sys.argv, sys.path[0], 'torch' in sys.modules, sys.flags); raise SystemExit(7)"


@pytest.mark.sweep
def test_run_behaves_as_python_does(tmp_path):
    (tmp_path / "script.py").write_text(PLAIN)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('the site is customized')")
    for target in (["script.py", "--help", "-m", "a b"], ["-m", "script", "--json"], ["missing.py"]):
        options = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site"), "PYTHONUNBUFFERED": "1"}
        ours = run(sys.executable, "-b", "-m", "fp8bridge", "run", *target, **options)
        theirs = run(sys.executable, "-b", *target, **options)
        assert ours.returncode == theirs.returncode > 0 and ours.stdout == "the site is customized\n" + theirs.stdout
    assert "name a script" in run(COMMAND, "run").stderr


PATCHED = """
import multiprocessing, sys
import torch.distributed.utils as utils

def check():
    assert utils._sync_params_and_buffers.__module__.startswith("fp8bridge")
    print("patched", flush=True)

if __name__ == "__main__":
    check()
    if sys.argv[1:] == ["--spawn"]:
        import torchao
        assert hasattr(torchao.quantization.Float8Tensor, "fsdp_pre_all_gather")
        (worker := multiprocessing.get_context("spawn").Process(target=check)).start()
        worker.join()
"""
LAUNCHERS = {
    "workers": ([COMMAND], ["--spawn"], 2),
    "torchrun": (
        [COMMAND.with_name("torchrun"), "--standalone", "--local-addr", "127.0.0.1", "-m", "fp8bridge"],
        [],
        1,
    ),
    "accelerate": ([COMMAND.with_name("accelerate"), "launch", "--num_processes", 1, "-m", "fp8bridge"], [], 1),
}


@pytest.mark.parametrize("name", LAUNCHERS)
@pytest.mark.sweep
def test_run_patches_scripts_under_launchers_and_their_workers(name, tmp_path):
    launcher, arguments, processes = LAUNCHERS[name]
    (tmp_path / "script.py").write_text(PATCHED)
    result = run(*launcher, "run", tmp_path / "script.py", *arguments)
    assert result.returncode == 0 and result.stdout.count("patched") == processes, result.stderr
