"""Replacing the model in a folder that other programs read, for `export` and `save_pretrained`.

The writer fills a hidden draft folder. Its files then move in, and one rename makes loaders see them: that of the index
or of the single file, or where the config changes too, that of the whole folder.
"""

import contextlib
import filecmp
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fp8bridge.errors import Error, warn
from fp8bridge.io import files, folders, lookup, side_files, swapping
from fp8bridge.migrations import exports
from fp8bridge.versions import VERSION

INDEX = "model.safetensors.index.json"
RECORD = ".fp8bridge-files.json"  # for each variant, the size of each weights file that we wrote
_SIDE = "side files"  # in the record, where the variants are: their checksums
_DRAFT = ".fp8bridge-draft"
_CONFIG = "config.json"
_CONFIGS = (_CONFIG, "generation_config.json")
_IDLE_KEYS = ("transformers_version", "_diffusers_version", "_name_or_path", "use_cache")  # no weight depends on them


class Shipped(NamedTuple):
    names: set[str]  # of the side files that the folder will have from us
    users_own: set[str]  # the files of a tokenizer that was there


class ModelFolder:
    """Use it in a `with`. It refuses a folder that holds another writer's weights before anything is written."""

    def __init__(self, folder: Path, variant: str | None = None) -> None:
        self.folder, self.variant, self.token = folder.resolve(), variant or "", uuid.uuid4().hex[:8]
        self.draft = self.folder / _DRAFT
        self.new_side_files: set[str] = set()  # in the draft
        self.outdated: set[str] = set()  # our earlier ones
        self.set_aside: set[str] = set()  # the user's, whose place they take

    def __enter__(self) -> "ModelFolder":
        with self._explaining(), contextlib.ExitStack() as stack:
            if not (self.folder / folders.LOCK).exists():  # so that a refusal leaves no file
                self._check_is_ours()
            self.claim = folders.Claim(self.folder)
            stack.callback(self.claim.release)
            self._check_is_ours()
            self._tidy()
            stack.callback(self._tidy)
            self.draft.mkdir()
            self.closing = stack.pop_all()
        return self

    def __exit__(self, *unused: object) -> None:
        with self._explaining():
            self.closing.close()

    def check_config(self) -> bool:
        """Once the draft has its config. Returns whether the folder must be swapped, and refuses if it cannot be."""
        if not self._differs(_CONFIG, _IDLE_KEYS):
            return False
        ours = self._ours()
        found = {each.name for each in self.folder.glob("[!.]*") if each.suffix in (".safetensors", ".bin")}
        others = found - ours - self.claim.listed() - {"training_args.bin", *self.own_side_files()}
        if ours:  # the config is ours, and only another variant depends on it
            others &= set(folders.model_weights(self.folder))
        if others:
            raise Error(
                f"{self.folder} holds another model ({min(others)}), with its own config. Choose another folder."
            )
        if ours and (reason := swapping.unswappable_reason(self.folder)):
            raise Error(
                f"{self.folder} holds a model with another {_CONFIG}, and cannot be replaced in one step: {reason}. "
                "Write to a new folder, or remove the earlier model first."
            )
        return bool(ours)

    def add_side_files(self, sources: dict[str, Path], replaces: bool, keeps_earlier: bool) -> Shipped:
        """In place of those that we wrote earlier. The user's own stay, unless a tokenizer `replaces` theirs."""
        with self._explaining():
            ours, tokenizer = self.own_side_files(), side_files.tokenizer_in(self.folder)
            if keeps_earlier:
                ours &= sources.keys()
            elif tokenizer - ours and not any(map(side_files.is_tokenizer, sources)):
                ours -= tokenizer  # the user has made it their own, by changing a part
            present = {*sources, *tokenizer} - ours
            present = {name for name in present if (self.folder / name).is_file()}
            same = {
                name
                for name in (ours | present) & sources.keys()
                if filecmp.cmp(sources[name], self.folder / name, False)
            }
            others, self.outdated = present - same, ours - same
            theirs = set(filter(side_files.is_tokenizer, others))
            if replaces:
                self.set_aside, others, theirs = theirs, others - theirs, set()
            for name in sorted(each for each in others if each.endswith(".py"))[:1]:
                warn(
                    f"{self.folder} has a {name} of its own, so the model's is not copied there. Remove it to get that."
                )
            if theirs and any(map(side_files.is_tokenizer, sources)):
                warn(
                    f"{self.folder} has a {min(theirs)} of its own, so the model's tokenizer is not copied there. "
                    "Remove that file to get the model's."
                )
            would_mix = {name for name in sources if theirs and side_files.is_tokenizer(name)} - ours
            self.new_side_files = sources.keys() - same - others - would_mix
            for name in self.new_side_files:
                (self.draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(sources[name], self.draft / name)
            return Shipped(self.new_side_files | same, theirs)

    def own_side_files(self) -> set[str]:
        """Those that we wrote, and that nobody has changed since."""
        known = {name: each for name, each in self._records().get(_SIDE, {}).items() if lookup.is_inside(name)}
        paths = {name: self.folder / name for name in known if (self.folder / name).is_file()}
        return {name for name, path in paths.items() if side_files.checksum(path) in known[name]}

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        with self._explaining():
            folders.write_text(self.draft / name, json.dumps(content, indent=2))

    def write_index(self, name: str, shards: Iterable[Path]) -> None:
        """Of shards that are in the draft."""
        places, size = dict[str, str](), 0
        for path in shards:
            tensors = files.mapped(path)[0]
            places |= dict.fromkeys(tensors, path.name)
            size += sum(each.nbytes for each in tensors.values())
        self.write_json(name, {"metadata": {"total_size": size, "fp8bridge": VERSION}, "weight_map": places})

    def publish(self) -> None:
        with self._explaining():
            names = [path.relative_to(self.draft).as_posix() for path in self.draft.rglob("*") if path.is_file()]
            if set(names) <= self.new_side_files:  # upstream writes nothing on some ranks
                return
            if not (weights := _in_use(self.draft, names)):
                raise Error(
                    f"None of {', '.join(sorted(names))} is a weights file that fp8bridge can replace safely. "
                    "Save as safetensors, with no variant or one of letters, digits and underscores."
                )
            entry = min(weights, key=lambda name: not _is_index(name))
            swaps, earlier = self.check_config(), self._ours()
            for name in names:
                folders.sync(self.draft / name)
            configs = [name for name in _CONFIGS if name in names]
            for name in () if earlier else filter(self._differs, configs):
                self._keep_aside(name)
            self._record(earlier, weights)
            self.claim.note([*earlier, *weights, *(name for name in configs if not (self.folder / name).exists())])
            self._make_room_for_side_files()
            # If this is killed, the earlier weights are never left beside a new tokenizer.
            late = self.new_side_files if earlier else set()
            self._move(set(names) - weights - set(configs) - late, self.folder)
            if swaps:
                sibling = swapping.link_sibling(self.folder, {*earlier, *configs, _DRAFT})
                self._move([*configs, *weights, *late], sibling)
                swapping.swap(self.folder)
                return
            self._move(configs, self.folder)
            if (weights - {entry}) & earlier:
                self._publish_under_other_names(entry)
            self._move(weights - {entry}, self.folder)
            self._move([entry], self.folder)
            for name in filter(_is_entry, earlier - weights):  # a loader may prefer it to the new one
                (self.folder / name).unlink()
            self._move(late, self.folder)

    def _make_room_for_side_files(self) -> None:
        if not (self.new_side_files or self.outdated or self.set_aside):
            return
        for name in self.outdated:
            (self.folder / name).unlink()
        for name in self.set_aside:
            self._keep_aside(name)
        kept = {name: [side_files.checksum(self.folder / name)] for name in self.own_side_files()}
        new = {name: [side_files.checksum(self.draft / name)] for name in self.new_side_files}
        self._write_records(self._records() | {_SIDE: kept | new})

    def _publish_under_other_names(self, index: str) -> None:
        """Frees the names of the earlier shards, by first publishing second names for the new ones."""
        content = files.read_json(self.draft / index)
        links = {name: f"{self.token}-{name}" for name in set(content["weight_map"].values())}
        self.claim.note(links.values())
        for name, link in links.items():
            try:
                os.link(self.draft / name, self.draft / link)
            except OSError:  # a file system without hard links
                folders.sync(shutil.copyfile(self.draft / name, self.draft / link))
        self._record((), links.values())
        self._move(links.values(), self.folder)
        content["weight_map"] = {key: links[name] for key, name in content["weight_map"].items()}
        self.write_json(self.token, content)
        folders.commit(self.draft / self.token, self.folder / index)

    def _move(self, names: Collection[str], folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            folders.commit(self.draft / name, folder / name)

    def _records(self) -> dict[str, dict[str, list[int]]]:
        return files.read_json(self.folder / RECORD) if (self.folder / RECORD).is_file() else {}

    def _record(self, earlier: Collection[str], drafts: Collection[str]) -> None:
        """Adds to the record. Until the folder is tidied, a name may have the earlier size or the new one."""
        records = self._records()
        own = records.setdefault(self.variant, {})
        for path in (*(self.folder / name for name in earlier), *(self.draft / name for name in drafts)):
            own[path.name] = sorted({*own.get(path.name, ()), path.stat().st_size})
        self._write_records(records)

    def _write_records(self, records: dict[str, Any]) -> None:
        self.write_json(RECORD, records)
        folders.commit(self.draft / RECORD, self.folder / RECORD)

    def _ours(self) -> set[str]:
        """This variant's weights files that we wrote, and that nobody has replaced since."""
        sizes = self._records().get(self.variant, {})
        paths = [path for name in sizes if (path := self.folder / name).is_file() and path.name == name]
        found = {path.name for path in paths if _is_index(path.name) or path.stat().st_size in sizes[path.name]}
        return found or (set() if self.variant else _unrecorded_export(self.folder))

    def _check_is_ours(self) -> None:
        if checkpoint := folders.checkpoint_in(self.folder):
            raise Error(
                f"{self.folder} holds a checkpoint ({checkpoint}), which is not replaced. Choose another folder."
            )
        rivals = [name for name in folders.model_weights(self.folder) if folders.variant_of(name) == self.variant]
        others = {*rivals, *_in_use(self.folder, rivals)} - self._ours()
        if foreign := sorted(name for name in others if (self.folder / name).exists()):
            raise Error(
                f"{self.folder} holds another model's weights: fp8bridge has no record of writing {foreign[0]}. "
                "Move that file, and take it out of any index, or choose another folder."
            )

    def _differs(self, name: str, idle: Collection[str] = ()) -> bool:
        """Whether a config is there, and says something else than the draft's."""
        if not ((self.folder / name).exists() and (self.draft / name).exists()):
            return False
        try:
            old, new = (files.read_json(each / name) for each in (self.folder, self.draft))
        except Error:
            return True
        return any(old.get(key) != new.get(key) for key in (old.keys() | new.keys()) - set(idle))

    def _keep_aside(self, name: str) -> None:
        kept = self.folder / f"{name}.before-export-{self.token}"
        warn(f"The model has a {name} of its own. The one that was there is now {kept}.")
        (self.folder / name).rename(kept)

    def _tidy(self) -> None:
        """Removes what a write has outdated, or what one that failed or was killed has left."""
        swapping.clear_sibling(self.folder, self.claim.listed() | {*_CONFIGS, RECORD})
        records, is_torn = self._records(), bool(self.claim.listed())
        in_use = _in_use(self.folder, folders.model_weights(self.folder))
        self.claim.tidy(in_use and in_use | set(_CONFIGS))
        if is_torn and records:
            self.draft.mkdir(exist_ok=True)
            variants = {key: each for key, each in records.items() if key != _SIDE}
            self._write_records(
                records | {key: {n: each[n] for n in each.keys() & in_use} for key, each in variants.items()}
            )
        if self.draft.exists():
            shutil.rmtree(self.draft)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(f"Cannot write to {self.folder}: {error}. Make room, or choose another folder.") from error


def _is_index(name: str) -> bool:
    return name.endswith(".json")


def _is_entry(name: str) -> bool:
    """Whether a loader starts from such a file: an index, or weights that are not a shard."""
    match = folders.WEIGHTS.fullmatch(name)
    return match is not None and not match["shard"]


def _in_use(folder: Path, names: Collection[str]) -> set[str]:
    """The files among `names` that a loader starts from, and the shards that those list."""
    entries = set(filter(_is_entry, names))
    indexes = (files.read_json(folder / name) for name in entries if _is_index(name))
    return entries | {shard for index in indexes for shard in index.get("weight_map", {}).values()}


def _unrecorded_export(folder: Path) -> set[str]:
    shards = exports.own_shards(files.read_json(folder / INDEX)) if (folder / INDEX).is_file() else None
    return set() if shards is None else {INDEX, *(name for name in shards if (folder / name).is_file())}
