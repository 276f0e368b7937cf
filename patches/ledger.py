"""Patch records, and the one ledger of what they replaced."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Edit(NamedTuple):
    owner: Any  # an object, or a dict, in which the attribute is a key
    attribute: str
    value: Any
    may_be_new: bool = False  # any other replaces something, and the patch stays off if that has gone


class TooOldError(Exception):
    """The package lacks what a patch builds on. That is known of its version, and so is no cause for a warning."""


@dataclass(frozen=True)
class Patch:
    name: str
    module: str  # the patch applies once this has been imported
    errors: Sequence[str]  # what users see without the patch, to the letter. … stands for what varies.
    edits: Callable[[], list[Edit]]
    # By behaviour where that is cheap, else by structure; with no process group, CUDA or RNG. None where no version of
    # the package can know of the matter, such as our own weights. The probe is then that the edits' targets exist.
    has_defect: Callable[[], bool] | None = None
    waits_for: str | None = None  # a module of another package, where the defect is between the two
    report_url: str | None = None

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def cause(self) -> str:
        """The first paragraph of its file."""
        return " ".join((sys.modules[self.edits.__module__].__doc__ or "").split("\n\n")[0].split())


_ABSENT = object()
_originals: dict[str, list[tuple[Edit, Any]]] = {}


def apply(patch: Patch) -> None:
    """Does nothing if the patch is on, or not needed. All edits are built and checked before the first is made."""
    if patch.name in _originals or (patch.has_defect is not None and not patch.has_defect()):
        return
    edits = patch.edits()
    for owner, name, _, may_be_new in edits:
        if not (may_be_new or isinstance(owner, dict) or hasattr(owner, name)):
            raise AttributeError(f"{getattr(owner, '__name__', owner)} no longer has {name}")
    _originals[patch.name] = [(edit, _present(edit)) for edit in edits]
    for edit in edits:
        _make(edit)


def is_on(patch: Patch) -> bool:
    return patch.name in _originals


def undo(patch: Patch) -> None:
    """An edit that another library has since wrapped stays, because restoring the original would remove theirs too."""
    for edit, original in reversed(_originals.pop(patch.name, [])):
        if _present(edit) is edit.value:
            _make(edit._replace(value=original))


def _present(edit: Edit) -> Any:
    return (edit.owner if isinstance(edit.owner, dict) else vars(edit.owner)).get(edit.attribute, _ABSENT)


def _make(edit: Edit) -> None:
    write, remove = (operator.setitem, operator.delitem) if isinstance(edit.owner, dict) else (setattr, delattr)
    if edit.value is _ABSENT:
        remove(edit.owner, edit.attribute)
    else:
        write(edit.owner, edit.attribute, edit.value)


@contextlib.contextmanager
def with_attributes(owner: Any, **values: Any) -> Iterator[None]:
    """For the length of one call. None takes an attribute away."""
    before = {name: vars(owner).pop(name, _ABSENT) for name in values}
    vars(owner).update({name: value for name, value in values.items() if value is not None})
    try:
        yield
    finally:
        for name, value in before.items():
            vars(owner).pop(name, None)
            vars(owner).update({} if value is _ABSENT else {name: value})
