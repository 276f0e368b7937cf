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
from fp8bridge.patches import ledger
from fp8bridge.patches.ledger import Patch
from fp8bridge.tensor import serialization
from fp8bridge.tensor.native import Fp8Tensor

REGISTRY: dict[str, Patch] = {}
"""In the order of applying. The catalogues of `patches` and of `integrations` fill it."""
_occasions: dict[str, tuple[str, ...]] = {}
_wanted: set[str] = set()
_misfits: dict[str, str] = {}
_needs: "weakref.WeakSet[Need]" = weakref.WeakSet()


def register(each: Patch, *occasions: str) -> None:
    """`patch` switches all on. An occasion does so too: a mode or a backend of `prepare`, or one of the catalogue's."""
    REGISTRY[each.name], _occasions[each.name] = each, occasions


def names_for(*occasions: str) -> tuple[str, ...]:
    return tuple(name for name, own in _occasions.items() if not set(own).isdisjoint(occasions))


def patch() -> None:
    """Repairs the FP8 support of upstream packages: now if they are imported, else when they are.

    `FP8BRIDGE_DISABLE=name,name` leaves patches out.
    """
    if unknown := sorted(_disabled() - REGISTRY.keys()):
        message = f"FP8BRIDGE_DISABLE names no patch {unknown[0]!r}. Choose from {', '.join(REGISTRY)}."
        warn(message)
    enable(REGISTRY)


def unpatch() -> None:
    """Undoes `patch`. While an FP8 weight exists, the few patches that keep it correct stay on.

    Raises:
        Error: if a model from `prepare` is still in use, and needs a patch.
    """
    gc.collect()  # a model that was dropped may still sit in a reference cycle
    if _needs:
        names = ", ".join(sorted({name for need in _needs for name in need.names}))
        raise Error(f"A model that prepare() converted is still alive, and needs {names}. Delete it first.")
    has_weights = any(type(each) is Fp8Tensor for each in gc.get_objects())
    disable(name for name in REGISTRY if not (has_weights and name in names_for("any stored weight")))


def enable(names: Iterable[str]) -> None:
    for name in names:
        if name not in _wanted and name not in _disabled():
            _wanted.add(name)
            wrapt.register_post_import_hook(functools.partial(_when_imported, REGISTRY[name]), REGISTRY[name].module)


def disable(names: Iterable[str]) -> None:
    for name in reversed(list(names)):
        _wanted.discard(name)
        ledger.undo(REGISTRY[name])


def enable_before_import(backend: str) -> None:
    if backend == "modelopt":
        enable(["modelopt-jit-script"])  # without it, the import fails


def check_available(backend: str, mode: str, under_fsdp: bool) -> None:
    """Refuses if a patch that such a model cannot do without stays off."""
    essential = list(names_for(f"{backend} {mode}"))
    if mode == "inference":
        essential += ["torch-tp-stored", "torch-fsdp-stored"] if under_fsdp else ["torch-tp-stored"]
    if missing := [name for name in essential if name in _disabled()]:
        raise Error(f"backend='{backend}' needs the patch {missing[0]}. Take it out of FP8BRIDGE_DISABLE.")
    if "torch-fsdp-stored" in essential:
        enable(["torch-fsdp-stored"])
        if cause := state_of(REGISTRY["torch-fsdp-stored"])[1]:
            raise Error(f"This torch's FSDP2 cannot be made to shard FP8 weights ({cause}). Use a tested version.")


def enable_for(backend: str, mode: str, under_ep: bool) -> "Need | None":
    """A model may never be sharded, wrapped or saved, so it holds only its backend's own against `unpatch`."""
    enable(_wanted_for(backend, mode, under_ep))
    held = names_for(f"{backend} {mode}")
    if (backend, mode) == ("torchao", "inference"):  # without the others, its weights have hardly any ops
        held = _wanted_for(backend, mode, False)
    return Need(held) if held else None


def serving(schemes: Iterable[tuple[str, str]], under_ep: bool) -> tuple[str, ...]:
    """The patches that `prepare` switches on for these pairs of a backend and a mode, and that are on now."""
    wanted = {name for pair in schemes for name in _wanted_for(*pair, under_ep)}
    return tuple(name for name, each in REGISTRY.items() if name in wanted and ledger.is_on(each))


def _wanted_for(backend: str, mode: str, under_ep: bool) -> tuple[str, ...]:
    return names_for(mode, f"{backend} {mode}", f"helps {backend} {mode}", "ep" if under_ep else mode)


def gathers_fp8() -> bool:
    return ledger.is_on(REGISTRY["torch-fsdp-fp8-gather"])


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
    modules = list(filter(None, (chosen.module, chosen.waits_for)))
    if any(find_spec(each.partition(".")[0]) is None for each in modules):
        return "package absent", None
    if chosen.name in _disabled():
        return "disabled", None
    if failure := next(filter(None, map(import_failure, modules)), None) or _misfits.get(chosen.name):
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


def _when_imported(chosen: Patch, imported: object) -> None:
    if chosen.waits_for is None:
        _apply(chosen, imported)
    else:
        wrapt.register_post_import_hook(functools.partial(_apply, chosen), chosen.waits_for)


def _apply(chosen: Patch, imported: object) -> None:
    if chosen.name not in _wanted:
        return
    try:
        _misfits.pop(chosen.name, None)
        ledger.apply(chosen)
    except ledger.TooOldError as error:
        _misfits[chosen.name] = str(error)
    except Exception as error:  # this runs inside the user's import, which an unknown version must not break
        _misfits[chosen.name] = repr(error)
        message = f"Patch {chosen.name} does not fit the installed {chosen.package}, and stays off: {error!r}"
        warn(message)


serialization.on_unpickling.append(lambda: enable(names_for("any stored weight")))
