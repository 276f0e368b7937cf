"""`fp8bridge convert`."""

import argparse
import sys
import warnings

from fp8bridge.converter.convert import convert
from fp8bridge.converter.options import FORMATS
from fp8bridge.errors import Error, Fp8Warning
from fp8bridge.tensor.recipes import STORAGE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a folder, a file or a name on the Hub, in float or FP8")
    parser.add_argument("target", help="a folder, or a single file that ends in .safetensors")
    parser.add_argument("--recipe", choices=STORAGE, help="by default rowwise from floats, and an FP8 source's own")
    parser.add_argument("--format", choices=FORMATS, help="by default the one that serves the model best")
    patterns = {"action": "extend", "nargs": "+", "metavar": "GLOB"}
    parser.add_argument("--skip", help="layers that stay float", **patterns)  # type: ignore[arg-type]
    parser.add_argument("--include", help="layers that the defaults would skip", **patterns)  # type: ignore[arg-type]
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--adapter", help="a LoRA adapter to add to the weights: PEFT's folder, or a name on the Hub")


def main(given: argparse.Namespace) -> int:
    options = {name: getattr(given, name) for name in ("recipe", "format", "skip", "include", "revision", "adapter")}
    with warnings.catch_warnings():
        warnings.showwarning = _show
        try:
            convert(given.source, given.target, **options)
        except Error as error:
            print(f"Error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("Stopped. Run the same command to go on.", file=sys.stderr)
            return 130
    return 0


def _show(message: object, category: type[Warning], *where: object, **more: object) -> None:
    """Without the line of our source that a warning points at."""
    print(f"{'Warning' if category is Fp8Warning else category.__name__}: {message}", file=sys.stderr)
