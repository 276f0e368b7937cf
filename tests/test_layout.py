"""Imports run one way, and only the adapters and the patches know the upstream packages."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fp8bridge"
UPWARDS = [
    "kernels",
    "scaled",
    "parallel",
    "layers",
    "adapters",
    "planning",
    "checkpoint",
    "patches",
    "(public)",
    "cli",
]
FOR_EVERYONE = {"errors", "tested_versions", "batches", "tables"}
UPSTREAM = {"torchao", "modelopt", "transformer_engine", "accelerate", "peft"}
FOR_OLD_PICKLES = "fp8bridge.scaled.layers"


def level(module):
    part = [*module.split("."), ""][1]
    return -1 if part in FOR_EVERYONE else UPWARDS.index(part if part in UPWARDS else "(public)")


def imports():
    """Those inside functions too."""
    folders = [PACKAGE, PACKAGE / "adapters", PACKAGE / "patches"]  # rglob may not follow the two links
    for path in {path for folder in folders for path in folder.rglob("*.py")}:
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                yield from ((module, prefix + each.name) for each in node.names)


@pytest.fixture(scope="module")
def edges():
    found = set(imports())
    assert ("fp8bridge.adapters.native", "fp8bridge.kernels") in found
    return found


def test_imports_run_one_way(edges):
    own = [(a, b) for a, b in edges if b.startswith("fp8bridge.") and a not in (FOR_OLD_PICKLES, "fp8bridge.__main__")]
    assert [(a, b) for a, b in own if level(a) < level(b) or b.startswith(FOR_OLD_PICKLES)] == []


def test_only_adapters_and_patches_import_a_quantizer(edges):
    assert {a.split(".")[1] for a, b in edges if b.partition(".")[0] in UPSTREAM} == {"adapters", "patches"}
