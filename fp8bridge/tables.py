"""Tables as plain text, which reads the same in a terminal, a log and a notebook."""

import io
import shutil
import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table


def table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, safe_box=True)


def text(*parts: str | Table) -> str:
    """Tables fit a terminal's width. Other lines are left whole, so that they can be pasted."""
    width = shutil.get_terminal_size().columns if sys.stdout is not None and sys.stdout.isatty() else 200
    page = io.StringIO()
    console = Console(file=page, width=width, color_system=None, markup=False, highlight=False, force_jupyter=False)
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, str))
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())
