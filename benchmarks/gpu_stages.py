"""`make gpu`: the tests and benchmarks that need a GPU, in stages, the most valuable first.

Each step has a process and a time limit of its own, and no failure stops the rest.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import results

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470  # for a stage, so that it ends within 8 minutes
ONE_OF_EACH = ("weight_only/64/wide", "block_matmul/many", "grouped/many", "amax/axes", "cast/blocks")  # to rehearse
KERNELS, EXPERTS, MODELS = (f"tests/gpu/test_gpu_{name}.py" for name in ("kernels", "experts", "models"))


def stages(rehearse, table):
    """Each step is a command line for Python."""
    workers = ["-n", str(min(os.cpu_count(), 12))] if importlib.util.find_spec("xdist") and not rehearse else []
    pytest, benchmark = ["-m", "pytest", "-q", "-m", "gpu", *workers], ["benchmarks/run.py", *["--quick"] * rehearse]
    others = ["tests/gpu" if rehearse else "tests"]
    return {
        "kernels": [[*pytest, KERNELS, EXPERTS]],
        "headline": [[*benchmark, "weight_only", "training"]],
        "tiles": [["benchmarks/tile_sweep.py", *["--table", str(table), *ONE_OF_EACH] * rehearse]],
        "layers": [[*pytest, *others, "--ignore", KERNELS, "--ignore", EXPERTS, "--ignore", MODELS]],
        "models": [
            [*pytest, MODELS],
            [*benchmark, "compiled", "experts", "whole_models", "torchao_backend"],
        ],
    }


def run(step, seconds, path, environment):
    """Returns what went wrong, if anything did."""
    command = [sys.executable, *step, f"--results={path}"]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return f"exit status {status}" if (status := process.wait(seconds)) else None
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} seconds"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers and ranks too


def main():
    names = list(stages(False, None))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--results", type=Path, required=True, help="the file that each result is appended to")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes, on the CPU and Triton's interpreter")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(names):
        parser.error(f"no stage {unknown.pop()!r}: choose from {', '.join(names)}")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "OMP_WAIT_POLICY": "passive"}
    environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if args.rehearse else {"TRITON_INTERPRET": "0"}
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not args.rehearse and subprocess.run(has_gpu).returncode:
        parser.error("torch sees no CUDA GPU. `make gpu-rehearsal` runs without one")

    path, failed = args.results.resolve(), []
    path.parent.mkdir(parents=True, exist_ok=True)
    for name in args.stages or names:
        steps, start, outcome = stages(args.rehearse, path.with_suffix(".tiles.json"))[name], time.monotonic(), "passed"
        results.append(path, begins=name)
        for index, step in enumerate(steps):
            print(f"\n=== {name}: python {' '.join(step)}", flush=True)
            share = (SECONDS - (time.monotonic() - start)) / (len(steps) - index) ** 1.5  # later steps need more
            if error := run(step, share, path, environment):
                results.append(path, step=" ".join(step), error=error)
                outcome = "failed"
        results.append(path, ends=name, seconds=round(time.monotonic() - start), outcome=outcome)
        failed += [name] * (outcome == "failed")
    print(f"\nFor the tables, run: python benchmarks/results.py {args.results}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
