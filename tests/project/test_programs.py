"""What users run: the installs, the quickstart and the benchmark."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

QUICKSTART = ROOT / "examples" / "quickstart.py"


def python(*args, cwd=ROOT, **env):
    command, env = [sys.executable, *map(str, args)], os.environ | {"COLUMNS": "120"} | env
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def figures(output, row):
    return [float(cell.replace(",", "")) for cell in re.findall(r"│ ([\d.,]+) ", re.search(f"{row}.*", output)[0])]


@pytest.fixture
def source(tmp_path):
    """The project's files, without what was built in place, as a git repository."""
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", *ignored))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=tmp_path / "source", check=True, capture_output=True)
    return tmp_path / "source"


@pytest.mark.parametrize("route", ["a wheel from the sdist", "git, without a compiler"])
@pytest.mark.sweep
def test_the_quickstart_runs_from_each_kind_of_install(route, source, tiny_model, tmp_path):
    package, site, is_built = f"git+{source.as_uri()}", tmp_path / "site", "wheel" in route
    if is_built:
        python("-m", "build", "--no-isolation", cwd=source)  # the sdist, and then the wheel from that alone
        (package,) = (source / "dist").glob("*.whl")
    compiler = {} if is_built else {"CC": "false"}
    python(
        "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-t", site, package, **compiler
    )
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"fp8bridge", "bin"}
    assert all((site / "fp8bridge" / name).exists() for name in ("py.typed", "adapters/torchao", "patches/torchao"))

    # -S leaves out the checkout's editable install, which would stand in for any file that is missing.
    path = os.pathsep.join([str(site), str(Path(torch.__file__).parents[1])])
    arguments = (tiny_model, "--tokens", 2, "--backend", "torchao" if is_built else "native")
    output = python("-S", QUICKSTART, *arguments, cwd=tmp_path, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    assert ("kernel: cpu (" if is_built else "kernel: reference") in output
    assert figures(output, "perplexity")[-1] == pytest.approx(1, abs=0.01)
    sizes = [size * 1e6 for size in figures(output, "weights, MB")[:3]]
    assert sizes == pytest.approx([4 * 86016, 2 * 86016, 86016 + 4 * 1152], rel=1e-3)
    assert len(figures(output, "prompt, tokens/s")) == len(figures(output, "decoding, tokens/s")) == 5


def test_the_quickstart_names_what_is_wrong(tiny_model, tmp_path, monkeypatch, capsys):
    def complaint(*arguments):
        monkeypatch.setattr(sys, "argv", ["quickstart.py", str(tiny_model), *map(str, arguments)])
        with pytest.raises(SystemExit, match="2"):
            runpy.run_path(str(QUICKSTART), run_name="__main__")
        return capsys.readouterr().err

    (tmp_path / "utf16.txt").write_text("some words", encoding="utf-16")
    assert "as UTF-8 text" in complaint("--text", tmp_path / "utf16.txt")
    assert "Choose from 'weight_only'" in complaint("--recipe", "int8")


@pytest.mark.sweep
def test_the_benchmark_prints_its_tables():
    output = python(ROOT / "benchmarks" / "run.py", "--quick")
    assert output.count("|---") >= 10 and len(re.findall(r"\| \d+\.\d\dx", output)) > 20
