"""The `fp8bridge` command."""

import argparse
import sys

from fp8bridge.adapters.protocol import DEFAULT_RECIPES
from fp8bridge.cli import convert, doctor, running
from fp8bridge.tensor.recipes import STORAGE


def main() -> int:
    parser = argparse.ArgumentParser(prog="fp8bridge", description="FP8 for PyTorch models, sharded or not.")
    commands = parser.add_subparsers(dest="command")
    examine = commands.add_parser(
        "doctor", help="the default: check the installed packages, the kernels and the patches"
    )
    examine.add_argument("--json", action="store_true", help="print JSON")
    usage = "%(prog)s [--mode MODE] [--recipe RECIPE] (script.py | -m module | command) [ARGS ...]"
    run = commands.add_parser("run", usage=usage, help="run an unedited script or command with the patches on")
    run.add_argument("--mode", choices=DEFAULT_RECIPES, help="load each transformers model with this Fp8Config(mode=)")
    run.add_argument("--recipe", choices=STORAGE, help="and with this recipe")
    convert.add_arguments(commands.add_parser("convert", help="convert a model's files to FP8, or back to float"))
    arguments = sys.argv[1:]
    command, *rest = arguments = ["doctor", *arguments] if arguments in ([], ["--json"]) else arguments
    if command == "run" and rest[:1] not in (["-h"], ["--help"]):  # argparse would take the script's options for ours
        own, rest = running.split_options(rest)
        options = {name: value for name, value in vars(run.parse_args(own)).items() if value}
        if rest in ([], ["-m"]):
            run.error("name a script, a command, or a module after -m")
        if sys.flags.no_site or sys.flags.ignore_environment:
            run.error("python's -S, -E and -I would leave the script unpatched. Start python without them.")
        running.become(rest, options)
    given = parser.parse_args(arguments)
    return convert.main(given) if command == "convert" else doctor.main(given.json)
