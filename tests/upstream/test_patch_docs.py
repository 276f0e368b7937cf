"""docs/patches.md is generated: the patches from their records, and each stack's row from a run on that stack."""

import importlib
import re
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import pytest

import fp8bridge
import stacks
from fp8bridge import patches
from fp8bridge.patches import ledger

PAGE = Path(__file__).parents[2] / "docs" / "patches.md"


def row(*cells):
    return f"| {' | '.join(cells)} |"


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
        importlib.import_module(patch.module)
    off = [f"`{patch.name}`" for patch in present if not ledger.is_on(patch)]
    return row(name, *(wanted or "" for wanted in stacks.STACKS[name]), ", ".join(off))


def with_table(page, header, rows):
    table = "\n".join([row(*header), row(*["---"] * len(header)), *rows])
    page, count = re.subn(rf"^\| {header[0]} \|.*(\n\|.*)*", lambda _: table, page, flags=re.MULTILINE)
    assert count == 1
    return page


def test_the_page_is_current(request):
    page, current = PAGE.read_text(encoding="utf-8"), installed_stack()
    records = [
        row(f"[`{p.name}`]({p.report_url})" if p.report_url else f"`{p.name}`", p.error)
        for p in patches.REGISTRY.values()
    ]
    known = {line.split(" | ")[0][2:]: line for line in page.splitlines()} | {current: stack_row(current)}
    runs = [known.get(name, row(name, "not run yet")) for name in stacks.STACKS]
    wanted = with_table(page, ("Patch", "What you see without it"), records)
    wanted = with_table(wanted, ("Stack", *stacks.PACKAGES, "Patches not needed"), runs)
    if request.config.getoption("--update-docs"):
        PAGE.write_text(wanted, encoding="utf-8")
    else:
        assert page == wanted, f"run: nox -s {current} -- --update-docs"
