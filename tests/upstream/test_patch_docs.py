"""Each stack's row in docs/patches.md comes from a run on that stack."""

from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

import pytest
from generated_docs import DOCS, hold, row, with_table

import fp8bridge
import stacks
from fp8bridge import patches
from fp8bridge.patches import ledger

PAGE = DOCS / "patches.md"


def installed_stack():
    def is_installed(requirement):
        package, wanted = requirement.split("==")
        try:
            return version(package).split("+")[0] == wanted
        except PackageNotFoundError:
            return False

    names = [name for name in stacks.STACKS if all(map(is_installed, stacks.requirements(name)))]
    return names[0] if names else pytest.skip("the installed versions are none of the stacks")


def stack_row(name):
    fp8bridge.patch()
    present = [patch for patch in patches.REGISTRY.values() if find_spec(patch.package)]
    for patch in present:
        patches.import_failure(patch.module)  # a prototype may be newer than the stack, or need Triton
    off = [f"`{patch.name}`" for patch in present if not ledger.is_on(patch)]
    return row(name, *(wanted or "" for wanted in stacks.STACKS[name]), ", ".join(off))


def test_the_page_is_current(request):
    page, current = PAGE.read_text(encoding="utf-8"), installed_stack()
    known = {line.split(" | ")[0][2:]: line for line in page.splitlines()} | {current: stack_row(current)}
    runs = [known.get(name, row(name, "not run yet")) for name in stacks.STACKS]
    wanted = with_table(page, ("Stack", *stacks.PACKAGES, "Patches that stay off"), runs)
    hold(PAGE, wanted, request, f"nox -s {current} -- -k patch_docs")
