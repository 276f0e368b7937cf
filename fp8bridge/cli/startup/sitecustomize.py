"""Switches the patches on once the script has imported torch, so that it can still set torch's variables first."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).parent
_PACKAGES = os.environ.get("FP8BRIDGE_RUN_PACKAGES", "").split()  # those that are patched, and fp8bridge


def _patch(imported: ModuleType) -> None:
    """Not while one of the others is half imported: the end of that import comes here again."""
    others = (sys.modules.get(name) for name in _PACKAGES if name != imported.__name__)
    if not any(getattr(each and each.__spec__, "_initializing", False) for each in others):
        importlib.import_module("fp8bridge.auto")


if os.environ.get("FP8BRIDGE_RUN") == sys.prefix:  # another environment's python is left alone
    import wrapt

    if importlib.util.find_spec("fp8bridge") is None:  # it was started from a checkout
        sys.path.append(str(_HERE.parents[2]))
    for _name in _PACKAGES:
        wrapt.register_post_import_hook(_patch, _name)
elif "FP8BRIDGE_RUN_CONFIG" in os.environ:
    sys.stderr.write(f"fp8bridge: {sys.executable} is of another environment, so its models do not load in FP8.\n")

# This file hides any other of its name, which must run too.
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", [each for each in sys.path if Path(each) != _HERE])
if _hidden is not None and _hidden.loader is not None:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
