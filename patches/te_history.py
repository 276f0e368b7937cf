"""The checkpoints of `Trainer` and Accelerate lack the history of amaxes that delayed scaling keeps.

It is the same on all ranks, and gets a file of its own.
"""

from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge.errors import Error
from fp8bridge.patches.ledger import Edit, Patch

_FILE = "fp8_history.safetensors"


def _histories(models: list[nn.Module]) -> dict[str, Tensor]:
    layers = enumerate(layer for model in models for layer in model.modules() if "te_scheme" in vars(layer))
    return {f"{n}.{key}": each for n, layer in layers for key, each in adapters.load("te").hidden_state(layer).items()}


def save(models: list[nn.Module], folder: str) -> None:
    if (history := _histories(models)) and not (dist.is_initialized() and dist.get_rank()):
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file({key: each.cpu() for key, each in history.items()}, Path(folder, _FILE))


def load(models: list[nn.Module], folder: str) -> None:
    if not (Path(folder, _FILE).exists() and (history := _histories(models))):
        return
    saved = load_file(Path(folder, _FILE))
    if {key: each.shape for key, each in saved.items()} != {key: each.shape for key, each in history.items()}:
        raise Error(
            f"{Path(folder, _FILE)} is for other FP8 layers or another amax_history_len. "
            "Resume with the settings of that run, or remove the file to start a new history."
        )
    for key, each in history.items():
        each.copy_(saved[key])


def _edits() -> list[Edit]:
    from transformers import Trainer

    upstream_save, upstream_load = Trainer._save_scaler, Trainer._load_scaler

    def save_scaler(trainer: Any, output_dir: str) -> None:
        upstream_save(trainer, output_dir)
        save([trainer.model], output_dir)

    def load_scaler(trainer: Any, checkpoint: str | None) -> None:
        upstream_load(trainer, checkpoint)
        if checkpoint is not None:
            load([trainer.model], checkpoint)

    return [Edit(Trainer, "_save_scaler", save_scaler), Edit(Trainer, "_load_scaler", load_scaler)]


PATCH = Patch(
    name="transformers-te-history",
    module="transformers.trainer",
    errors=["No error: a resumed Trainer starts delayed scaling without its history"],
    edits=_edits,
)
