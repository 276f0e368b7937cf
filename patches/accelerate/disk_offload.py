"""Accelerate offloads to disk through NumPy, which cannot hold an FP8 weight and its scales."""

from pathlib import Path
from typing import Any

from fp8bridge.layers.offloading import read_fp8, write_fp8
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8


def _edits() -> list[Edit]:
    from accelerate import big_modeling
    from accelerate.utils.offload import OffloadedWeightsLoader, save_offload_index

    upstream_read, upstream_write = OffloadedWeightsLoader.__getitem__, big_modeling.offload_state_dict

    def read(loader: Any, key: str) -> Any:
        stored = None if key in loader.state_dict else read_fp8(loader.index[key])
        return upstream_read(loader, key) if stored is None else stored

    def write_all(save_dir: Any, state_dict: dict[str, Any]) -> None:
        upstream_write(save_dir, {name: each for name, each in state_dict.items() if not is_fp8(each)})
        index = {name: write_fp8(each, name, Path(save_dir)) for name, each in state_dict.items() if is_fp8(each)}
        save_offload_index(index, save_dir)

    return [Edit(OffloadedWeightsLoader, "__getitem__", read), Edit(big_modeling, "offload_state_dict", write_all)]


PATCH = Patch(
    name="accelerate-disk-offload",
    module="accelerate",
    errors=[".numpy() is not supported for tensor subclasses", "No error: offloaded weights rest on disk as floats"],
    edits=_edits,
)
