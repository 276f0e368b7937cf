"""The files of a model's own code: those that its configs name, with what they import. Nothing here runs that code."""

import ast
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from fp8bridge.errors import Error

_VOCABULARY_TABLES = ("VOCAB_FILES_NAMES", "vocab_files_names")  # where a tokenizer lists its files


def named_in(config: Mapping[str, Any]) -> Iterator[str]:
    """Yields the files that transformers or diffusers would import for a config, or for the configs inside it."""
    pipelines = [each.get("impl") for each in _values(config.get("custom_pipelines")) if isinstance(each, dict)]
    for entry in (*_values(config.get("auto_map")), *pipelines):
        for reference in entry if isinstance(entry, list) else [entry]:
            if isinstance(reference, str):  # "module.Class", maybe after "repository--"
                yield reference.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py"
    for name, value in config.items():
        if isinstance(value, dict):
            yield from named_in(value)
        elif "_class_name" in config and isinstance(value, list) and len(value) == 2 and isinstance(value[0], str):
            yield f"{value[0]}.py" if name == "_class_name" else f"{name}/{value[0]}.py"


def with_imports(roots: Collection[str], names: Collection[str], path_of: Callable[[str], Path]) -> set[str]:
    """Returns those of `names` that are roots, or that a root imports or lists as a vocabulary, however indirectly."""
    found, pending = set(), list(roots)
    while pending:
        if (name := pending.pop()) in names and name not in found:
            found.add(name)
            pending += _needed_by(path_of(name), posixpath.dirname(name)) if name.endswith(".py") else ()
    return found


def _values(mapping: object) -> list[Any]:
    """Returns a dict's values. Older tokenizers have a list in its place."""
    return list(mapping.values()) if isinstance(mapping, dict) else mapping if isinstance(mapping, list) else []


def _needed_by(path: Path, folder: str) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise Error(f"{path} is part of the model, and is no valid Python ({error}). Copy it again.") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            base = posixpath.join(folder, *[".."] * (node.level - 1))
            for each in node.names:
                yield from _files_of(base, f"{node.module or ''}.{each.name}")
        elif isinstance(node, ast.Import):
            for each in node.names:
                yield from _files_of(folder, each.name)
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in _VOCABULARY_TABLES:
            values = node.value.values if isinstance(node.value, ast.Dict) else []
            yield from (posixpath.join(folder, str(each.value)) for each in values if isinstance(each, ast.Constant))


def _files_of(folder: str, module: str) -> Iterator[str]:
    """Yields the files that a module, and each package on the way to it, may be in."""
    for part in module.strip(".").split("."):
        folder = posixpath.normpath(posixpath.join(folder, part))
        yield from (f"{folder}.py", f"{folder}/__init__.py")
