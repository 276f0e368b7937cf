"""Reads from a module's bytecode how it uses a weight, so that no layer runs in float unreported."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType

from torch import nn

from fp8bridge.layers.classes import own_forwards

_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "requires_grad", "is_cuda"}
_TYPE_TESTS = ("isinstance", "hasattr", "type")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF")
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
    """The attributes whose weight the forward reads, and those that it uses whole."""
    read, used = set(), set()
    for code in _forward_code(cls, own=False):
        ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
        names = [op.argval if op.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for op in ops] + [None, None]
        for index, (name, member, detail) in enumerate(zip(names, names[1:], names[2:], strict=False)):
            if member == "weight" and detail not in _METADATA and ops[index - 2].argval not in _TYPE_TESTS:
                read.add(name)
            elif member in (None, "forward"):
                used.add(name)
    return read, used


def may_read_weight(parent: object, child: str) -> bool:
    """Whether a forward puts the child in a variable, and computes with some variable's `.weight`."""
    cls: type = type(parent)
    return child in _held_beside_a_read(cls)


@functools.cache
def _held_beside_a_read(cls: type) -> set[str]:
    reading = filter(_reads_a_variables_weight, _forward_code(cls, own=False))
    return {name for code in reading for name in _held_in_variables(list(dis.get_instructions(code)))}


def _reads_a_variables_weight(code: CodeType) -> bool:
    """In a method, or in a comprehension inside it."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    for before, variable, member, detail in zip(ops, ops[1:], ops[2:], ops[3:], strict=False):
        is_variable = variable.opname.startswith(_VARIABLES) and not variable.argrepr.endswith("self")
        is_weight = member.opname == "LOAD_ATTR" and member.argval == "weight"
        if is_variable and is_weight and detail.argrepr not in _METADATA and before.argval not in _TYPE_TESTS:
            return True
    return any(_reads_a_variables_weight(each) for each in code.co_consts if isinstance(each, CodeType))


def _held_in_variables(ops: list[dis.Instruction]) -> set[str]:
    """The attributes that are assigned to a variable, or put in a tuple or a list."""
    held, loaded = set[str](), list[str]()
    for op, following in itertools.pairwise(ops):
        if op.opname == "LOAD_ATTR":
            loaded += [] if following.opname == "LOAD_ATTR" else [op.argval]
        elif not op.opname.startswith(_VARIABLES):
            held |= set(loaded) if op.opname.startswith(("STORE_FAST", "BUILD_TUPLE", "BUILD_LIST")) else set()
            loaded = []
    return held


def may_write_unseen(module: nn.Module) -> bool:
    """Whether its forward has a way to write to a tensor that leaves the tensor's version as it is."""
    cls: type = type(module)
    return _names_unseen_write(cls)


@functools.cache
def _names_unseen_write(cls: type) -> bool:
    """`x.to` in a forward also names `Module.to`, which is none of its code."""
    own = (code for code in _forward_code(cls, False) if code.co_filename != inspect.getfile(nn.Module))
    return any(not _UNSEEN_WRITES.isdisjoint(code.co_names) for code in own)


def _forward_code(cls: type, own: bool) -> Iterator[CodeType]:
    """The code of `forward`, and of every method that it names."""
    forwards = own_forwards(cls) if own else [vars(base).get("forward") for base in cls.__mro__]
    pending, seen = [getattr(inspect.unwrap(forward), "__code__", None) for forward in forwards if forward], set()
    while pending:
        code = pending.pop()
        if isinstance(code, CodeType) and code not in seen:
            seen.add(code)
            yield code
            methods = [inspect.getattr_static(cls, name, None) for name in code.co_names if name != "forward"]
            pending += [getattr(inspect.unwrap(m), "__code__", None) for m in methods if inspect.isfunction(m)]
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
