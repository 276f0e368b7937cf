"""The coordinator's part of a save: it claims each stage's folder, and later commits all of them, or none."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from fp8bridge.checkpoint import files, manifest
from fp8bridge.errors import Error
from fp8bridge.io import folders

_DATA = re.compile(r"rank\d+-(\d+-)?[0-9a-f]+\.safetensors")


class StageFolder(NamedTuple):
    root: Path  # what `save` was given
    folder: Path
    content: dict[str, Any]  # its manifest, but for the files
    ranks: list[int]


class Commit:
    def __init__(self, token: str) -> None:
        self.token = token
        self.claimed: list[tuple[StageFolder, folders.Claim]] = []

    def claim(self, stage: StageFolder) -> None:
        folder = stage.folder
        try:
            _refuse_a_models_folder(stage.root)  # also before the lock, so that a refusal leaves no file
            # Ranks that share no mesh may each be saving their whole copy here.
            self.claimed.append((stage, claim := folders.Claim(folder)))
            _refuse_a_models_folder(stage.root)
            if manifest.path_in(folder).name == manifest.DRAFT:  # the last save was killed just after it had counted
                manifest.commit(folder)
            earlier = _earlier(folder) or {}
            is_another_model = earlier and earlier.get("model") != stage.content["model"]
            if is_another_model and set(earlier.get("ranks", ())).isdisjoint(stage.content["ranks"]):
                raise Error(
                    f"Other ranks have saved another model to {folder}. Give each part of a model a folder of its own."
                )
            _tidy(claim)  # what a killed save has left would take up the room
            new = (manifest.file_name(rank, self.token) for rank in stage.ranks)
            claim.note([manifest.DRAFT, *new, *filter(_DATA.fullmatch, earlier.get("files", ()))])
        except OSError as error:
            raise Error(f"Cannot save to {folder}: {error}. Choose a folder that can be written to.") from error

    def commit(self, written: dict[int, dict[str, Any] | None]) -> None:
        first = self.claimed[0][0].folder
        try:
            for stage, _ in self.claimed:
                listed = {manifest.file_name(r, self.token): each for r in stage.ranks if (each := written[r])}
                for name, about in listed.items():
                    files.check_size(stage.folder / name, about["size"])
                content = stage.content | {"token": self.token, "files": listed}
                if len(self.claimed) > 1:
                    content["first_stage"] = os.path.relpath(first.resolve(), stage.folder.resolve())
                manifest.write_draft(stage.folder, content)
            for stage, _ in self.claimed:
                manifest.commit(stage.folder)
        except OSError as error:
            raise Error(f"Cannot write a manifest in {first}: {error}. Make room, or choose another folder.") from error
        self.close(tidy=True)

    def close(self, tidy: bool) -> None:
        """Only once all ranks have stopped writing can the folder be tidied. Else the journal stays for the retry."""
        while self.claimed:
            _, claim = self.claimed.pop()
            with contextlib.suppress(OSError):  # the next save tries again
                if tidy:
                    _tidy(claim)
            claim.release()


def _refuse_a_models_folder(folder: Path) -> None:
    if found := folders.model_weights(folder):
        raise Error(
            f"{folder} holds a model ({found[0]}), which from_pretrained would still read in place of the checkpoint. "
            f"Save to a folder of its own, such as {folder / 'checkpoint'}."
        )


def _earlier(folder: Path) -> dict[str, Any] | None:
    """The manifest that counts. None if it cannot be read."""
    try:
        return manifest.read(path) if (path := manifest.path_in(folder)).exists() else {}
    except Error:
        return None


def _tidy(claim: folders.Claim) -> None:
    if (earlier := _earlier(claim.folder)) is not None:
        claim.tidy({manifest.path_in(claim.folder).name, *earlier.get("files", ())})
