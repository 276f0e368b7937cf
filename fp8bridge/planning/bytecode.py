"""Reads from a module's bytecode how it uses a weight, so that no layer runs in float unreported."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from fp8bridge.layers.classes import own_forwards

_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "requires_grad", "is_cuda"}
_TYPE_TESTS = ("isinstance", "hasattr", "type")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_UNSEEN_WRITES = {"data", "numpy", "data_ptr", "untyped_storage", "all_reduce", "broadcast", "recv"}
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "forward"}


def multiplies_catchably(cls: type) -> bool:
    """Whether a linear subclass's forward can end in a call that the converted layer catches."""
    return not own_forwards(cls) or any(
        op.argval in _PRODUCTS or op.argrepr == "@" or op.opname == "BINARY_MATRIX_MULTIPLY"
        for code in _forward_code(cls, own=True)
        for op in dis.get_instructions(code)
    )


def reads_weight(parent: object, child: str) -> bool:
    """Whether some path through a module's forward computes with a child's `.weight`."""
    cls: type = type(parent)
    if isinstance(parent, nn.TransformerEncoderLayer):
        return False  # only on its fast path, which prepare closes
    # transformers' older decoders read it only to imitate the tensor parallelism of their pretraining.
    slices = getattr(parent, "pretraining_tp", getattr(getattr(parent, "config", None), "pretraining_tp", None))
    return child in _children(cls)[0] and slices != 1


def calls(parent: object, child: str) -> bool:
    cls: type = type(parent)
    return child in _children(cls)[1]


@functools.cache
def _children(cls: type) -> tuple[set[str | None], set[str | None]]:
    """The attributes (and theirs, with a dot) whose weight the forward reads, and those that it uses whole."""
    read, used = set(), set()
    for code in _forward_code(cls, own=False):
        ops = _instructions(code)
        names = [op.argval if op.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for op in ops] + [None, None]
        for index, (name, member, detail) in enumerate(zip(names, names[1:], names[2:], strict=False)):
            if member == "weight" and detail not in _METADATA and ops[index - 2].argval not in _TYPE_TESTS:
                read.add(name)
                if index and name and names[index - 1]:
                    read.add(f"{names[index - 1]}.{name}")
            elif member in (None, "forward"):
                used.add(name)
    return read, used


def may_read_weight(ancestor: nn.Module, path: str) -> bool:
    """Whether its forward may compute with the `.weight` of the layer at that path, in a way that does not prove it."""
    cls: type = type(ancestor)
    child, *below = path.split(".")
    is_in_container = len(below) == 1 and isinstance(getattr(ancestor, child), _CONTAINERS)
    if is_in_container or not below:
        return child in _held_beside_a_read(cls)
    return path in _children(cls)[0]  # as in `self.block.layer.weight`


@functools.cache
def _held_beside_a_read(cls: type) -> set[str]:
    """The attributes that a forward passes around, if it reads the weight of any layer that it does not name."""
    codes = [_instructions(code) for code in _forward_code(cls, own=False, with_functions=True)]
    if not any(map(_reads_unnamed_weight, codes)):
        return set()
    pairs = (pair for ops in codes for pair in itertools.pairwise(ops))
    return {op.argval for op, following in pairs if _loads_value(op) and not _loads_value(following)}


def _reads_unnamed_weight(ops: list[dis.Instruction]) -> bool:
    """That of a variable, or of a container's item."""
    for before, layer, member, detail in zip(ops, ops[1:], ops[2:], ops[3:], strict=False):
        is_variable = layer.opname.startswith(_VARIABLES) and not layer.argrepr.endswith("self")
        is_item = layer.opname == "BINARY_SUBSCR" or layer.argrepr == "[]"
        is_read = _loads_value(member) and member.argval == "weight" and detail.argrepr not in _METADATA
        if (is_variable or is_item) and is_read and before.argval not in _TYPE_TESTS:
            return True
    return False


def _loads_value(op: dis.Instruction) -> bool:
    """An attribute, and not to call it at once, which from Python 3.12 is the same instruction."""
    return op.opname == "LOAD_ATTR" and "NULL|self" not in op.argrepr


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]


def may_write_unseen(module: nn.Module) -> bool:
    """Whether its forward has a way to write to a tensor that leaves the tensor's version as it is."""
    cls: type = type(module)
    return _names_unseen_write(cls)


@functools.cache
def _names_unseen_write(cls: type) -> bool:
    """`x.to` in a forward also names `Module.to`, which is none of its code."""
    codes = _forward_code(cls, own=False, with_functions=True)
    own = (code for code in codes if code.co_filename != inspect.getfile(nn.Module))
    return any(not _UNSEEN_WRITES.isdisjoint(code.co_names) for code in own)


def _forward_code(cls: type, own: bool, with_functions: bool = False) -> Iterator[CodeType]:
    """The code of `forward`, and of every method that it names. `with_functions`: of every global function too."""
    forwards = own_forwards(cls) if own else [vars(base).get("forward") for base in cls.__mro__]
    pending, seen = _with_globals(forwards), set()
    while pending:
        code, namespace = pending.pop()
        if code not in seen:
            seen.add(code)
            yield code
            names = [name for name in code.co_names if name != "forward"]
            members = [inspect.getattr_static(cls, name, None) for name in names]
            members += [namespace.get(name) for name in names if with_functions]
            pending += _with_globals(each for each in members if isinstance(each, (FunctionType, staticmethod)))
            pending += [(constant, namespace) for constant in code.co_consts if isinstance(constant, CodeType)]


def _with_globals(functions: Iterable[Any]) -> list[tuple[CodeType, dict[str, Any]]]:
    """Their code, without their decorators."""
    unwrapped = map(inspect.unwrap, functions)
    return [(each.__code__, each.__globals__) for each in unwrapped if isinstance(each, FunctionType)]
