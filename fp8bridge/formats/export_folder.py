"""The folder of an export. New shards get new names, so the earlier export stays whole until the index is replaced."""

import contextlib
import json
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8bridge.errors import Error, warn
from fp8bridge.formats import files, folders, side_files, swapping
from fp8bridge.versions import installed

_INDEX = "model.safetensors.index.json"
_CONFIG = "config.json"
_LOADED_AS_WEIGHTS = re.compile(r"model(-\d+(-of-\d+)?)?\.safetensors(\.index\.json)?")


class ExportFolder:
    def __init__(
        self, folder: Path, configs: dict[str, Any], copies: dict[str, Path], stack: contextlib.ExitStack
    ) -> None:
        """Refuses a folder that it cannot take, before it writes any weights."""
        self.folder, self.configs, self.token = folder.resolve(), configs, uuid.uuid4().hex[:8]
        with self._explaining():
            self._check_is_ours()
            self.copies = self._wanted(copies)
            self.claim = folders.Claim(self.folder)
            stack.callback(self.claim.release)
            self._tidy()
            stack.callback(self._tidy)
            self.swaps = bool(self._in_use()) and self._differs(_CONFIG)
            if self.swaps and (reason := swapping.unswappable_reason(self.folder)):
                raise Error(
                    f"{folder} holds an export with another {_CONFIG}, and cannot be replaced in one step: {reason}. "
                    "Export to a new folder, or remove the earlier export first."
                )

    def new_shard(self, index: int) -> Path:
        name = f"model-{index + 1:05}-{self.token}.safetensors"
        self.claim.note([name])
        return self.folder / name

    def publish(self, places: dict[str, str], total_bytes: int) -> None:
        metadata = {"total_size": total_bytes, "fp8bridge": installed("fp8bridge") or ""}
        texts = self.configs | {_INDEX: {"metadata": metadata, "weight_map": places}}  # the index comes last
        with self._explaining():
            earlier = self._in_use()
            for name in () if earlier else filter(self._differs, self.configs):
                self._keep_aside(name)
            for name, data in self.copies.items():
                self.claim.note([draft := self._draft(Path(name).name)])
                (self.folder / name).parent.mkdir(exist_ok=True)
                (self.folder / draft).write_bytes(data)
                folders.commit(self.folder / draft, self.folder / name)
            new = (name for name in self.configs if not (self.folder / name).exists())
            self.claim.note([*earlier, *new, *(self._draft(name) for name in texts)])
            folder = swapping.link_sibling(self.folder, earlier | texts.keys()) if self.swaps else self.folder
            for name, content in texts.items():
                folders.write_text(folder / self._draft(name), json.dumps(content, indent=2))
                folders.commit(folder / self._draft(name), folder / name)
            if self.swaps:
                swapping.swap(self.folder)

    def _wanted(self, copies: dict[str, Path]) -> dict[str, bytes]:
        """A tokenizer that is there may be the user's own, and is neither replaced nor mixed with another."""
        contents = {name: path.read_bytes() for name, path in copies.items()}
        present = side_files.in_folder(self.folder) if contents else {}
        if others := [name for name, path in present.items() if contents.get(name) != path.read_bytes()]:
            warn(
                f"{self.folder} has a {others[0]} of its own, so the model's tokenizer is not copied there. "
                "Remove that file to get the model's."
            )
        return {} if others else {name: content for name, content in contents.items() if name not in present}

    def _draft(self, name: str) -> str:
        return f".{name}.{self.token}"

    def _differs(self, name: str) -> bool:
        """Whether a config is there, and says something else."""
        try:
            return (self.folder / name).exists() and files.read_json(self.folder / name) != self.configs[name]
        except Error:
            return True

    def _keep_aside(self, name: str) -> None:
        kept = (self.folder / name).rename(self.folder / f"{name}.before-export-{self.token}")
        warn(f"The export has a {name} of its own. The one that was there is now {kept}.")

    def _in_use(self) -> set[str]:
        """The index of an export, and the shards that it lists."""
        index = files.read_json(self.folder / _INDEX) if (self.folder / _INDEX).is_file() else {}
        return {_INDEX, *index["weight_map"].values()} if "fp8bridge" in index.get("metadata", {}) else set()

    def _check_is_ours(self) -> None:
        if not self.folder.is_dir():
            return
        ours = self._in_use() | folders.journal_of(self.folder)
        others = sorted(each.name for each in self.folder.iterdir() if each.name not in ours)
        if _INDEX not in ours and _CONFIG in others and any(name.endswith((".safetensors", ".bin")) for name in others):
            raise Error(f"{self.folder} holds another model, which the export would replace. Choose another folder.")
        if foreign := list(filter(_LOADED_AS_WEIGHTS.fullmatch, others)):
            raise Error(
                f"{self.folder} holds {foreign[0]}, which no export wrote, and which loaders may read in place of this "
                "one. Move that file, or choose another folder."
            )

    def _tidy(self) -> None:
        texts = {_INDEX, *self.configs}
        swapping.clear_sibling(self.folder, self.claim.listed() | texts)
        in_use = self._in_use()
        self.claim.tidy(in_use and in_use | texts)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(f"Cannot export to {self.folder}: {error}. Make room, or choose another folder.") from error
