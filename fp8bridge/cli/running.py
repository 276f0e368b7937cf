"""`fp8bridge run`: this process becomes `python` or the command, so arguments and the exit status are theirs."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from fp8bridge.integrations.transformers.default_config import VARIABLE
from fp8bridge.patches import REGISTRY


def split_options(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns our own options, which come first, and the rest."""
    count = 0
    while count < len(arguments) and arguments[count].partition("=")[0] in ("--mode", "--recipe"):
        count += 1 if "=" in arguments[count] else 2
    return arguments[:count], arguments[count:]


def _command(name: str) -> str | None:
    """Returns the program of that name, unless python would run it. This environment's own comes first."""
    if name.startswith("-") or os.sep in name or Path(name).is_file() or Path(name, "__main__.py").is_file():
        return None
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


def become(arguments: list[str], options: dict[str, str]) -> NoReturn:
    """The patches travel in the environment, and so reach every worker that the script starts."""
    before_us = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    flags = [flag for flag in before_us if flag != "-m"]
    path = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
    packages = " ".join(sorted({"fp8bridge", *(each.package for each in REGISTRY.values())}))
    settings = {"PYTHONPATH": os.pathsep.join(path), "FP8BRIDGE_RUN": sys.prefix, "FP8BRIDGE_RUN_PACKAGES": packages}
    environment = os.environ | settings | ({VARIABLE: json.dumps(options)} if options else {})
    if program := _command(arguments[0]):
        os.execve(program, [program, *arguments[1:]], environment)
    os.execve(sys.executable, [sys.executable, *flags, *arguments], environment)
