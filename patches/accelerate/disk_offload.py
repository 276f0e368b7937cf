"""Accelerate offloads to disk through NumPy, which cannot hold an FP8 weight and its scales."""

from pathlib import Path
from typing import Any

import torch

from fp8bridge.layers.offload_stores import FP8_FILE
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8


def write(weight: torch.Tensor, name: str, folder: Path) -> dict[str, Any]:
    """Returns the weight's entry in Accelerate's index."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(weight.detach().cpu(), path := folder.absolute() / f"{name}.fp8")
    return {FP8_FILE: str(path), "dtype": str(weight.dtype).removeprefix("torch."), "shape": list(weight.shape)}


def _edits() -> list[Edit]:
    from accelerate import big_modeling
    from accelerate.utils.offload import OffloadedWeightsLoader, save_offload_index

    upstream_read, upstream_write = OffloadedWeightsLoader.__getitem__, big_modeling.offload_state_dict

    def read(loader: Any, key: str) -> Any:
        if key in loader.state_dict or FP8_FILE not in loader.index[key]:
            return upstream_read(loader, key)
        return torch.load(loader.index[key][FP8_FILE], weights_only=True, mmap=True)

    def write_all(save_dir: Any, state_dict: dict[str, Any]) -> None:
        upstream_write(save_dir, {name: each for name, each in state_dict.items() if not is_fp8(each)})
        index = {name: write(each, name, Path(save_dir)) for name, each in state_dict.items() if is_fp8(each)}
        save_offload_index(index, save_dir)

    return [Edit(OffloadedWeightsLoader, "__getitem__", read), Edit(big_modeling, "offload_state_dict", write_all)]


PATCH = Patch(
    name="accelerate-disk-offload",
    module="accelerate",
    errors=[".numpy() is not supported for tensor subclasses", "No error: offloaded weights rest on disk as floats"],
    report_url=None,
    has_defect=lambda: True,  # it knows nothing of FP8 weights
    edits=_edits,
)
