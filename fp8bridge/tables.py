"""Tables as plain text, which reads the same in a terminal, a log and a notebook."""

import io
import re
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # a number that is a whole part of a module's name


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def without_indices(name: str) -> str:
    """The name under which the same layer of all blocks shares a row."""
    return INDEX.sub("*", name)


def text(*parts: str | Table) -> str:
    """Tables fit a terminal's width. Other lines are left whole, so that they can be pasted."""
    from rich import box, console, table  # it is slow to import

    width = shutil.get_terminal_size().columns if sys.stdout is not None and sys.stdout.isatty() else 200
    page = io.StringIO()
    out = console.Console(file=page, width=width, color_system=None, markup=False, highlight=False, force_jupyter=False)
    for part in parts:
        if isinstance(part, str):
            out.print(part, soft_wrap=True)
            continue
        columns = (table.Column(header, overflow="fold") for header in part.headers)
        drawn = table.Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, safe_box=True)
        for row in part.rows:
            drawn.add_row(*row)
        out.print(drawn)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())
