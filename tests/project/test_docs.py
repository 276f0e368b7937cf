"""The generated pages are current, and the README's command runs."""

import collections
import re
import shlex
import subprocess
import sys

import pytest
from generated_docs import DOCS, hold, row, with_table
from library_lists import ADOPTED, EXCUSED

from fp8bridge import patches

PARALLELISMS = ("one process", "DDP", "FSDP1", "FSDP2", "HSDP", "TP", "TP + FSDP2")
UPDATE = "pytest -k test_docs"
README = (DOCS.parent / "README.md").read_text(encoding="utf-8")


def test_the_page_of_errors(request):
    sections = [(DOCS / "errors.md").read_text(encoding="utf-8").partition("\n## ")[0]]
    for patch in patches.REGISTRY.values():
        report = f" [Upstream report]({patch.report_url})." if patch.report_url else ""
        errors = "\n".join(patch.errors)
        sections.append(f"## {patch.name}\n\n```text\n{errors}\n```\n\n{patch.cause}{report}\n")
    hold(DOCS / "errors.md", "\n".join(sections), request, UPDATE)


def test_the_table_of_what_is_supported(request):
    """conftest.py has noted what the `covers` marks of CI's tests say, even of those that this run leaves out."""
    tested = collections.defaultdict(set)
    for backend, mode, recipe, parallelism in request.config.covered:
        tested[backend, mode, recipe].add(parallelism)
    if request.config.args != request.config.getini("testpaths"):
        pytest.skip("only some test files were collected")
    rows = [
        row(*key, *("yes" if each in ways else "" for each in PARALLELISMS)) for key, ways in sorted(tested.items())
    ]
    page = (DOCS / "support.md").read_text(encoding="utf-8")
    hold(DOCS / "support.md", with_table(page, ("Backend", "Mode", "Recipe", *PARALLELISMS), rows), request, UPDATE)


def test_the_table_of_what_each_library_makes(request):
    rows = []
    for library, adopted in ADOPTED.items():
        names = collections.defaultdict(list)
        for name, fate in (
            {name: f"Adopted as `{each}`." for name, each in adopted.items()} | EXCUSED[library]
        ).items():
            names[fate].append(f"`{name}`")
        rows += [row(library, ", ".join(each), fate) for fate, each in names.items()]
    page = (DOCS / "support.md").read_text(encoding="utf-8")
    hold(DOCS / "support.md", with_table(page, ("Library", "Its own name", "After `prepare`"), rows), request, UPDATE)


def test_the_readmes_command_patches_a_script(tmp_path):
    (tmp_path / "train.py").write_text("import torch, sys; assert sys.modules['fp8bridge.patches']._wanted")
    command = shlex.split(re.search(r"^fp8bridge run.*", README, re.MULTILINE)[0], comments=True)
    subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, check=True)
