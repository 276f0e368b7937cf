"""Repairs to upstream packages: one file per defect, grouped by package.

A patch edits only class attributes, and helpers that upstream looks up at each call. It never replaces a public
function, so a name that a script has already taken with `from x import y` gets the repair too.
"""

import functools
import gc
import importlib
import os
import weakref
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import wrapt

from fp8bridge.errors import Error, warn
from fp8bridge.patches import catalogue, fsdp_gather, ledger, modelopt
from fp8bridge.patches.accelerate import tp_replicas
from fp8bridge.patches.catalogue import REGISTRY as REGISTRY
from fp8bridge.patches.ledger import Patch

BEFORE_MODELOPT = (modelopt.jit_script.PATCH.name,)  # without it, the import fails

_wanted: set[str] = set()
_misfits: dict[str, str] = {}
_needs: "weakref.WeakSet[Need]" = weakref.WeakSet()


def patch() -> None:
    """Repairs the FP8 support of upstream packages: now if they are imported, else when they are.

    `FP8BRIDGE_DISABLE=name,name` leaves patches out.
    """
    if unknown := sorted(_disabled() - REGISTRY.keys()):
        message = f"FP8BRIDGE_DISABLE names no patch {unknown[0]!r}. Choose from {', '.join(REGISTRY)}."
        warn(message)
    enable(REGISTRY)


def unpatch() -> None:
    """Gives upstream its own objects back."""
    if _needs:
        gc.collect()  # a model that was dropped may still sit in a reference cycle
    if _needs:
        names = ", ".join(sorted({name for need in _needs for name in need.names}))
        raise Error(f"A model that prepare() converted is still alive, and needs {names}. Delete it first.")
    disable(REGISTRY)


def enable(names: Iterable[str]) -> None:
    for name in names:
        if name not in _wanted and name not in _disabled():
            _wanted.add(name)
            wrapt.register_post_import_hook(functools.partial(_apply, REGISTRY[name]), REGISTRY[name].module)


def disable(names: Iterable[str]) -> None:
    for name in reversed(list(names)):
        _wanted.discard(name)
        ledger.undo(REGISTRY[name])


def needed(backend: str, mode: str) -> tuple[str, ...]:
    """The patches that a prepared model needs for as long as it lives."""
    essential: tuple[Patch, ...] = ()
    if backend == "modelopt":
        essential = wanted = modelopt.PATCHES
    elif (backend, mode) == ("torchao", "inference"):
        essential, wanted = catalogue.FOR_TORCHAO_WEIGHTS, catalogue.FOR_STORED_WEIGHTS
    if missing := [each.name for each in essential if each.name in _disabled()]:
        raise Error(f"backend='{backend}' needs the patch {missing[0]}. Take it out of FP8BRIDGE_DISABLE.")
    return tuple(each.name for each in wanted) if essential else ()


def enable_data_parallel(mode: str) -> None:
    """For any backend. A model may never be sharded or wrapped, so it does not hold these against `unpatch`."""
    enable(each.name for each in (catalogue.FOR_DATA_PARALLEL if mode == "inference" else [fsdp_gather.PATCH]))
    enable([tp_replicas.PATCH.name])


def gathers_fp8() -> bool:
    return ledger.is_on(fsdp_gather.PATCH)


class Need:
    """Switches patches on, and keeps `unpatch` from them while it, a copy or an unpickled one lives."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        _needs.add(self)
        enable(name for name in names if name in REGISTRY)

    def __reduce__(self) -> tuple[Any, ...]:
        return Need, (self.names,)


def state_of(chosen: Patch) -> tuple[str, str | None]:
    """Imports the patch's package, and says what `patch` has done there, and why if it could not."""
    if find_spec(chosen.package) is None:
        return "package absent", None
    if chosen.name in _disabled():
        return "disabled", None
    if failure := import_failure(chosen.module) or _misfits.get(chosen.name):
        return "cannot apply", failure
    return "active" if ledger.is_on(chosen) else "not needed", None


@functools.cache
def import_failure(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:
        return f"import {module} raises {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return None


def _disabled() -> set[str]:
    return set(os.environ.get("FP8BRIDGE_DISABLE", "").replace(",", " ").split())


def _apply(chosen: Patch, imported: object) -> None:
    if chosen.name not in _wanted:
        return
    try:
        _misfits.pop(chosen.name, None)
        ledger.apply(chosen)
    except Exception as error:  # this runs inside the user's import, which an unknown version must not break
        _misfits[chosen.name] = repr(error)
        message = f"Patch {chosen.name} does not fit the installed {chosen.package}, and stays off: {error!r}"
        warn(message)
