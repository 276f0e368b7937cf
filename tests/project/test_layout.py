"""Imports run one way, inside a folder too, and only a few folders know the upstream packages."""

import ast
import collections
import functools
import graphlib
import re

import fresh_python
import pytest
from support import ROOT

PACKAGE = ROOT / "fp8bridge"
UPWARDS = [
    *("kernels", "tensor", "migrations", "records", "functional", "parallel", "layers", "adapters", "planning"),
    *(
        "io",
        "engines",
        "formats",
        "checkpoint",
        "patches",
        "preparing",
        "integrations",
        "converter",
        "diagnostics",
        "(public)",
        "cli",
    ),
]
FOR_EVERYONE = {"_torch", "errors", "versions", "batches", "tables", "ties"}
UPSTREAM = {"torchao", "modelopt", "transformer_engine", "accelerate", "peft"}


def level(module):
    part = [*module.split("."), ""][1]
    return -1 if part in FOR_EVERYONE else UPWARDS.index(part if part in UPWARDS else "(public)")


@functools.cache
def nodes():
    folders = [PACKAGE, PACKAGE / "adapters", PACKAGE / "patches"]  # rglob may not follow the two links
    return [
        (".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts), node)
        for path in {path for folder in folders for path in folder.rglob("*.py")}
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    ]


def imports():
    """Those inside functions too."""
    for module, node in nodes():
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from ((module, prefix + each.name) for each in node.names)


def own_imports():
    """Each importer, the module of ours that it imports, and whether that is inside a function."""
    modules = {module.removesuffix(".__init__") for module, _ in nodes()}
    functions = (node for _, node in nodes() if isinstance(node, ast.FunctionDef))
    late = {id(inner) for node in functions for inner in ast.walk(node)}
    for module, node in nodes():
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for each in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            if (name := prefix + each.name if prefix + each.name in modules else prefix[:-1]) in modules:
                yield module.removesuffix(".__init__"), name, id(node) in late


def words():
    """Each module's attribute names and strings. Docstrings are for people, and may name anything."""
    docstrings = {id(node.value) for _, node in nodes() if isinstance(node, ast.Expr)}
    for module, node in nodes():
        if isinstance(node, ast.Attribute):
            yield module, node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
            yield module, node.value


@pytest.fixture(scope="module")
def edges():
    found = set(imports())
    assert ("fp8bridge.adapters.native", "fp8bridge.tensor.rounding") in found
    return found


def test_imports_run_one_way(edges):
    own = [(a, b) for a, b in edges if b.startswith("fp8bridge.") and a != "fp8bridge.__main__"]
    assert [(a, b) for a, b in own if level(a) < level(b)] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = collections.defaultdict(set)
    for importer, imported, _ in own_imports():
        graph[importer].add(imported)
    assert "fp8bridge.integrations.transformers.quantizer" in graph["fp8bridge.integrations.config"], "in a function"
    order = list(graphlib.TopologicalSorter(graph).static_order())  # it raises on a cycle, and names it
    assert order.index("fp8bridge.formats.read.model_files") < order.index("fp8bridge.formats.read.reader")


def test_conventions_know_no_other_part_of_formats_and_none_knows_the_writer():
    own = [(a.split("."), b.split(".")) for a, b, _ in own_imports()]
    parts = {(a[2], b[2]) for a, b in own if a[1:2] == b[1:2] == ["formats"] and a[2] != b[2]}
    assert {b for a, b in parts if a == "conventions"} == {"file_tensor"}
    assert [a for a, b in parts if b == "write"] == []


def test_no_two_classes_share_a_name():
    names = collections.Counter(node.name for _, node in nodes() if isinstance(node, ast.ClassDef))
    assert names["Fp8Tensor"] == 1 and [name for name, count in names.items() if count > 1] == []


def test_an_import_in_a_function_is_for_an_optional_package():
    optional = re.compile(r"fp8bridge\.(adapters\.(torchao|modelopt|te)\b|integrations\.\w+\.quantizer$)")
    assert [(a, b) for a, b, is_late in own_imports() if is_late and not optional.match(b)] == []


def test_only_adapters_patches_and_integrations_import_a_quantizer(edges):
    found = {a.split(".")[1] for a, b in edges if b.partition(".")[0] in UPSTREAM}
    assert found == {"adapters", "patches", "integrations"}


def test_nothing_else_names_a_backend_or_its_keys():
    named = re.compile(r"torchao|modelopt|transformer.engine|^te$|quantizer|^_amax$|_weight_mask", re.IGNORECASE)
    found = {module for module, word in words() if named.search(word)}
    others = {each for each in found if each.split(".")[1] not in ("adapters", "patches", "integrations", "migrations")}
    # A convention may name the tool that writes it, and these know what transformers notes on a model.
    in_formats = ("conventions.__init__", "conventions.modelopt", "conventions.torchao")
    in_formats += ("read.model_files", "read.adoption", "weight_conversions")
    assert others == {"fp8bridge.engines.transformers", *(f"fp8bridge.formats.{name}" for name in in_formats)}


def test_a_module_has_one_attribute_of_ours():
    """The others are on tensors, whose pickles depend on them, or on objects of torch and the other libraries."""
    naming = {module for module, word in words() if word.startswith("_fp8bridge")}
    found = [each for each in naming if each.split(".")[1] in ("layers", "planning", "formats", "integrations")]
    assert found == ["fp8bridge.integrations.transformers.fp8_files"], "it marks transformers' quantizers"


def test_private_torch_names_live_in_one_package(edges):
    """But for those that a patch or an integration for torch replaces: its scenario in tests/upstream holds them."""

    def may_use_them(module):
        return module.startswith(("fp8bridge._torch.", "fp8bridge.patches.torch.", "fp8bridge.integrations.torch."))

    private = {word for module, word in words() if module.startswith("fp8bridge._torch.")}
    private = {word for word in private if re.fullmatch(r"_[A-Za-z]\w*", word) and not word.startswith("_fp8bridge")}
    assert {"_C", "_local_tensor", "_parameters"} < private
    private -= {"_replace", "_load_from_state_dict"}  # documented: a tuple's method, and one for subclasses to override
    used = {(module, word) for module, word in words() if word in private and not may_use_them(module)}
    assert used == {("fp8bridge.integrations.safetensors_files", "_flatten")}  # safetensors' own
    assert {(a, b) for a, b in edges if b.startswith("torch.") and "._" in b and not may_use_them(a)} == set()


def test_nothing_walks_the_stack():
    """But to point a warning at the user's line."""
    walkers = {module for module, word in words() if word in ("_getframe", "currentframe", "walk_stack", "f_back")}
    assert walkers == {"fp8bridge.errors"}


def test_a_bare_import_installs_no_hook():
    script = """
import sys, torch
tables = {name: each for name, each in vars(torch.nn.modules.module).items() if name.startswith("_global_")}
finders = list(sys.meta_path)
import fp8bridge
assert tables and not any(tables.values()) and sys.meta_path == finders
assert not any(map(fp8bridge.patches.ledger.is_on, fp8bridge.patches.REGISTRY.values()))
"""
    result = fresh_python.run(script)
    assert result.returncode == 0, result.stderr


def test_nothing_reads_bytecode_or_source_text():
    readers = {"__code__", "co_names", "getsource", "getsourcelines"}
    assert {(module, word) for module, word in words() if word in readers} == set()
    assert {module for module, name in imports() if name == "dis"} == set()
