"""safetensors reads a tensor's bytes by their address, and an FP8 weight or torchao's all-gather weight has none.

A stored weight is written as its codes and scales, and `load_file` makes one weight of them again.
"""

import functools
import importlib
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8bridge.adapters import gather_weight
from fp8bridge.errors import Error
from fp8bridge.formats.conventions import saved_tensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import WRAPPERS, as_floats, is_fp8, unpack


class _Described(dict[str, Any]):
    """The tensors of a file, with what its header says."""

    header: dict[str, str]


class _File:
    """Stands in for `safe_open`, in a file that has FP8 weights."""

    def __init__(self, file: Any, path: object, notes: dict[str, Any]) -> None:
        self.file, self.path, self.notes = file, path, notes
        self.scales = {key for note in notes.values() for key in note["keys"][1:]}

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *failure: object) -> None:
        self.file.__exit__(*failure)

    def metadata(self) -> Any:
        return self.file.metadata()

    def keys(self) -> list[str]:
        return [key for key in self.file.offset_keys() if key not in self.scales]

    offset_keys = keys

    def get_tensor(self, key: str) -> Any:
        if (note := self.notes.get(key)) is None:
            return self.file.get_tensor(key)
        parts = [self.file.get_tensor(each) for each in note["keys"]]
        return saved_tensors.put_together(parts, note, f"{key} in {self.path}")

    def get_tensors(self) -> dict[str, Tensor]:
        return {key: self.get_tensor(key) for key in self.keys()}


def _opening(upstream: Callable[..., Any]) -> Callable[..., Any]:
    def safe_open(path: object, *args: Any, **kwargs: Any) -> Any:
        file = upstream(path, *args, **kwargs)
        notes = saved_tensors.notes(file.metadata() or {})
        return _File(file, path, notes) if notes else file

    return safe_open


def _plain(tensors: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    plain, notes = dict[str, Any](), {}
    for key, each in tensors.items():
        if not is_fp8(each):
            plain[key] = _floats(each)
            continue
        parts, notes[key] = saved_tensors.taken_apart(key, each.detach())
        if taken := [name for name in parts if name != key and name in tensors]:
            raise Error(f"The scales of {key} cannot be saved as {taken[0]}, which is taken. Use torch.save.")
        plain |= parts
    return plain, saved_tensors.header(notes)


def _floats(tensor: Any) -> Any:
    """Of a view that is no matrix, of the all-gather's wrapper, and of a stack that torchao has made by itself."""
    values = as_floats(gather_weight.unwrapped(tensor))
    values = values.dequantize() if type(values) in WRAPPERS else values
    return tensor if values is tensor else values.contiguous()


def _memory(tensor: Any) -> Any:
    """By which ties are found."""
    return unpack(tensor).codes if is_fp8(tensor) else gather_weight.unwrapped(tensor)


def _edits() -> list[Edit]:
    upstream: Any = importlib.import_module("safetensors.torch")
    flatten_name = "_flatten_as_ptr" if hasattr(upstream, "_flatten_as_ptr") else "_flatten"  # before 0.8
    upstream_flatten, upstream_shared = getattr(upstream, flatten_name), upstream._find_shared_tensors
    upstream_complete = upstream._is_complete
    upstream_deserialize, upstream_to_torch = upstream.deserialize, upstream._view2torch

    def flatten(tensors: Any, *args: Any) -> Any:
        if not isinstance(tensors, dict):
            return upstream_flatten(tensors, *args)
        plain, header = _plain(tensors)
        described = _Described(upstream_flatten(plain, *args))
        described.header = header
        return described

    def with_header(write: Callable[..., Any]) -> Callable[..., Any]:
        def serialize(tensors: Any, *args: Any, metadata: Any = None) -> Any:
            if metadata:  # it may have been read from another file
                metadata = {key: each for key, each in metadata.items() if key != saved_tensors.HEADER}
            if header := getattr(tensors, "header", None):
                metadata = {"format": "pt", **(metadata or {}), **header}  # Accelerate refuses one with no format
            return write(dict(tensors), *args, metadata=metadata)

        return serialize

    def deserialize(data: bytes) -> Any:
        described = _Described(upstream_deserialize(data))
        described.header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
        return described

    def to_torch(described: Any) -> Any:
        if not isinstance(described, _Described):
            return upstream_to_torch(described)
        tensors = upstream_to_torch(described.items())
        for key, note in saved_tensors.notes(described.header).items():
            tensors[key] = saved_tensors.put_together([tensors.pop(each) for each in note["keys"]], note, key)
        return tensors

    def find_shared(tensors: dict[str, Any]) -> Any:
        return upstream_shared({key: _memory(each) for key, each in tensors.items()})

    return [
        Edit(upstream, flatten_name, flatten),
        Edit(upstream, "serialize", with_header(upstream.serialize)),
        Edit(upstream, "serialize_file", with_header(upstream.serialize_file)),
        Edit(upstream, "deserialize", deserialize),
        Edit(upstream, "_view2torch", to_torch),
        Edit(upstream, "safe_open", _opening(upstream.safe_open)),
        Edit(upstream, "_find_shared_tensors", find_shared),
        Edit(upstream, "_is_complete", lambda tensor: upstream_complete(_memory(tensor))),
    ]


def _accelerate_edits() -> list[Edit]:
    from accelerate.utils import modeling

    return [Edit(modeling, "safe_open", _opening(modeling.safe_open))]


def _peft_edits() -> list[Edit]:
    """Other programs read an adapter's file, and skip the keys that they do not know. So it holds floats."""
    from peft import peft_model

    upstream = peft_model.get_peft_model_state_dict

    @functools.wraps(upstream)
    def state_dict(*args: Any, **kwargs: Any) -> dict[str, Any]:
        with torch.no_grad():
            return {key: _floats(each) for key, each in upstream(*args, **kwargs).items()}

    return [Edit(peft_model, "get_peft_model_state_dict", state_dict)]


_ERRORS = [
    "Attempted to access the data pointer on an invalid python storage",
    "Error while serializing: invalid shape, data type, or offset for tensor",
]
SAFETENSORS = Patch(name="safetensors-weights", module="safetensors.torch", errors=_ERRORS, edits=_edits)
ACCELERATE = Patch(
    name="accelerate-safetensors",
    module="accelerate",
    errors=["No error: with several devices, load_checkpoint_in_model takes FP8 codes for values"],
    edits=_accelerate_edits,
)
PEFT = Patch(
    name="peft-safetensors",
    module="peft",
    errors=["No error: without fp8bridge, an adapter's FP8 embedding loads without its scales"],
    edits=_peft_edits,
)
