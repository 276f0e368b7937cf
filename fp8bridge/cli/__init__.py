"""The `fp8bridge` command."""

import argparse
import sys

from fp8bridge.cli import convert, doctor, running


def main() -> int:
    parser = argparse.ArgumentParser(prog="fp8bridge", description="FP8 for PyTorch models, sharded or not.")
    commands = parser.add_subparsers(dest="command")
    examine = commands.add_parser(
        "doctor", help="the default: check the installed packages, the kernels and the patches"
    )
    examine.add_argument("--json", action="store_true", help="print JSON")
    usage = "%(prog)s (script.py | -m module) [ARGS ...]"
    run = commands.add_parser("run", usage=usage, help="run an unedited script with the patches on")
    convert.add_arguments(commands.add_parser("convert", help="convert a model's files to FP8, or back to float"))
    arguments = sys.argv[1:]
    command, *rest = arguments = ["doctor", *arguments] if arguments in ([], ["--json"]) else arguments
    if command == "run" and rest[:1] not in (["-h"], ["--help"]):  # argparse would take the script's options for ours
        if rest in ([], ["-m"]):
            run.error("name a script, or a module after -m")
        if sys.flags.no_site or sys.flags.ignore_environment:
            run.error("python's -S, -E and -I would leave the script unpatched. Start python without them.")
        running.become(rest)
    given = parser.parse_args(arguments)
    return convert.main(given) if command == "convert" else doctor.main(given.json)
