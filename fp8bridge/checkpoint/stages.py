"""The checkpoints of a pipeline's stages, read as that of the whole model."""

import itertools
from pathlib import Path

from fp8bridge.checkpoint import manifest
from fp8bridge.checkpoint.pieces import Box, Checkpoint, Piece
from fp8bridge.errors import Error, listed

_BY_NAME = ("layers", "ties", "scalings", "weight_casts", "objects", "base")
_LISTS = ("model", "left_out")


def manifests_in(folder: Path) -> list[Path]:
    every = (manifest.path_in(manifest.stage_folder(folder, stage)) for stage in itertools.count())
    return list(itertools.takewhile(Path.exists, every))


class JoinedStages(Checkpoint):
    """Holds all stages' tensors, and the first stage's `extra`."""

    def __init__(self, manifests: list[Path]) -> None:
        super().__init__(manifests[0])
        self.stages = [Checkpoint(each) for each in manifests]
        self.owners: dict[str, Checkpoint] = {}
        # A stage's origin takes the layers of the others for unused.
        self.content = {key: each for key, each in self.content.items() if key != "origin"}
        for stage in self.stages[1:]:
            self._add(stage)

    def _add(self, stage: Checkpoint) -> None:
        content, root = self.content, self.folder.parent
        if "first_stage" in stage.content and stage.content["token"] != content["token"]:
            raise Error(f"{stage.folder} is from another save than {self.folder}. Copy the whole folder again.")
        if shared := set(content["model"]) & set(stage.content["model"]):
            raise Error(
                f"Several stages in {root} have {listed(shared)}, so they do not make one model. "
                f"Load each into its own model, as from {self.folder}."
            )
        for key in (each for each in _BY_NAME if each in stage.content):
            content[key] = content.get(key, {}) | stage.content[key]
        for key in _LISTS:
            content[key] = [*content.get(key, ()), *stage.content.get(key, ())]
        self.owners |= {name: stage for name in stage.entries if name not in self.entries}
        self.entries = stage.entries | self.entries
        content["tensors"] = self.entries

    def is_outdated(self) -> bool:
        return any(each.is_outdated() for each in self.stages)

    def check_sizes(self) -> None:
        for stage in self.stages:
            stage.check_sizes()

    def pieces(self, name: str, wanted: Box) -> list[Piece]:
        return self.owners[name].pieces(name, wanted) if name in self.owners else super().pieces(name, wanted)

    def is_moment(self, piece: Piece) -> bool:
        return piece.name not in self.owners and super().is_moment(piece)
