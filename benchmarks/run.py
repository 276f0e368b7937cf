"""Prints fp8bridge's speed as paired ratios, on a GPU if there is one. Above 1x, fp8bridge is faster."""

import argparse
import os
import sys
import traceback
import warnings

import backward
import checkpoints
import cpu_inference
import experts
import host_time
import machine_code
import results
import rollouts
import storing
import suites
import torch
import traffic
import tuning_kept
from timing import ON_GPU, machine

from fp8bridge.errors import Fp8Warning

SUITES = suites.SUITES | experts.SUITES | host_time.SUITES | checkpoints.SUITES | storing.SUITES | tuning_kept.SUITES
SUITES |= traffic.SUITES | machine_code.SUITES | backward.SUITES | rollouts.SUITES
SUITES |= {} if ON_GPU else cpu_inference.SUITES  # with a `weight_only` of its own


def show(rows, path):
    """Markdown, a row at a time, so that a long run shows its progress."""
    title, columns = next(rows)
    print(results.heading(title, columns))
    for cells in rows:
        print(results.row(cells, columns), flush=True)
        results.append(path, table=title, columns=columns, cells=cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--results", help="a file that each row is appended to")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {unknown.pop()!r}: choose from {', '.join(SUITES)}")
    warnings.simplefilter("ignore", Fp8Warning)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would print between the rows
    torch.manual_seed(0)

    print(machine())
    results.append(args.results, machine=machine())
    if not suites.HAS_TORCHAO:
        print("torchao is not installed, so its columns are empty.")
    failed = []
    for name in args.suites or SUITES:
        try:
            show(SUITES[name](args.quick), args.results)
        except Exception as error:  # the other suites still run
            traceback.print_exc()
            results.append(args.results, step=name, error=repr(error))
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
