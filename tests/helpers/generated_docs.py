"""Tables in the docs that tests write, and then hold current."""

import re

from support import ROOT

DOCS = ROOT / "docs"


def row(*cells):
    return f"| {' | '.join(cells)} |"


def with_table(page, header, rows):
    table = "\n".join([row(*header), row(*["---"] * len(header)), *rows])
    page, count = re.subn(rf"^\| {header[0]} \|.*(\n\|.*)*", lambda _: table, page, flags=re.MULTILINE)
    assert count == 1
    return page


def hold(path, wanted, request, command):
    if request.config.getoption("--update-docs"):
        path.write_text(wanted, encoding="utf-8")
    assert path.read_text(encoding="utf-8") == wanted, f"run: {command} --update-docs"
