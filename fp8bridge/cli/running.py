"""`fp8bridge run`: this process becomes plain `python`, so arguments, `__main__` and the exit status are python's."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from fp8bridge.patches import REGISTRY


def become(arguments: list[str]) -> NoReturn:
    """The patches travel in the environment, and so reach every worker that the script starts."""
    before_us = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    flags = [flag for flag in before_us if flag != "-m"]
    path = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
    packages = " ".join(sorted({"fp8bridge", *(each.package for each in REGISTRY.values())}))
    settings = {"PYTHONPATH": os.pathsep.join(path), "FP8BRIDGE_RUN": sys.prefix, "FP8BRIDGE_RUN_PACKAGES": packages}
    environment = os.environ | settings
    os.execve(sys.executable, [sys.executable, *flags, *arguments], environment)
