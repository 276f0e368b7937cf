"""Prints fp8bridge's speed as paired ratios, on a GPU if there is one. Above 1x, fp8bridge is faster."""

import argparse
import os
import warnings

import checkpoints
import experts
import suites
import torch
from timing import DEVICE, ON_GPU

from fp8bridge import kernels
from fp8bridge.errors import Fp8Warning
from fp8bridge.tensor.recipes import STORAGE

SUITES = suites.SUITES | experts.SUITES | checkpoints.SUITES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {unknown.pop()!r}: choose from {', '.join(SUITES)}")
    warnings.simplefilter("ignore", Fp8Warning)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would print between the rows
    torch.manual_seed(0)

    hardware = torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads"
    kernel = kernels.choose(DEVICE, None, STORAGE["weight_only"].weight)
    print(f"{hardware}; torch {torch.__version__}; kernel: {kernel.name}")
    if not suites.HAS_TORCHAO:
        print("torchao is not installed, so its columns are empty.")
    for name in args.suites or SUITES:
        # Markdown, a row at a time, so that a long run shows its progress.
        rows = SUITES[name](args.quick)
        title, columns = next(rows)
        print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'|'.join('-' * (len(column) + 2) for column in columns)}|")
        for row in rows:
            cells = (str(cell).ljust(len(column)) for cell, column in zip(row, columns, strict=True))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
