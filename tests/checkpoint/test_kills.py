"""A save or an export that is killed leaves the last good copy and the user's files, and the retry tidies up."""

import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoint_checks import assert_identical, snapshot
from ranks import mesh
from safetensors.torch import load_file
from support import llama, mlp

import fp8bridge
from fp8bridge.checkpoint import manifest
from fp8bridge.io import files, model_folder, swapping

INDEX = "model.safetensors.index.json"
USERS = ("notes.txt", "rank0-0-0123abcd.safetensors", "rank0-0123456789ab.safetensors", "logs/run.txt")
FILE_EVENTS = ("open", "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir")


def on_disk(root):
    paths = [os.path.join(folder, name) for folder, folders, names in os.walk(root) for name in folders + names]
    return {(path, (about := os.lstat(path)).st_ino, about.st_size, about.st_mtime_ns) for path in paths}


def is_killed(work, root, step=None, size=None):
    """Works in a child, which dies when it has changed the files under `root` so often, or when one reaches a size."""
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            states = []

            def count(event, args):
                if event in FILE_EVENTS and [state := on_disk(root)] != states[-1:]:
                    if len(states) == step:
                        os.kill(os.getpid(), signal.SIGKILL)
                    states.append(state)

            sys.addaudithook(count)
            if size is not None:
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitpid(child, 0)[1]
    assert status == 0 or os.WIFSIGNALED(status)
    return status != 0


def every_kill(folder, first, second):
    """Yields after each death of `second`: at some seeded sizes, and then at each state of its files."""
    sizes = [{"size": size} for size in (1, 30, *random.Random(0).sample(range(4000), 4))]
    for moment in itertools.chain(sizes, ({"step": step} for step in itertools.count())):
        shutil.rmtree(folder.parent)
        (folder / "logs").mkdir(parents=True)
        for name in USERS:
            (folder / name).write_text(name)
        first()
        if not is_killed(second, folder.parent, **moment):
            assert moment.get("step", 0) > 5, "the simplest save passes through six states"
            return
        yield
        second()
        assert all((folder / name).read_text() == name for name in USERS)
        assert [each.name for each in folder.parent.iterdir()] == [folder.name]
        yield


def names_in(folder):
    return {each.name for each in folder.iterdir()} - {".lock", model_folder.RECORD, "logs", *USERS}


def test_a_save_is_killed_at_every_step(tmp_path):
    models, folder, steps = [fp8bridge.prepare(mlp(64, 64, seed=seed)) for seed in range(3)], tmp_path / "run", []
    saves = [lambda step=step: fp8bridge.save(models[step], folder, extra=step) for step in range(2)]
    for _ in every_kill(folder, *saves):
        steps.append(fp8bridge.load(models[2], folder))
        assert_identical(snapshot(models[2]), snapshot(models[steps[-1]]))
        if len(steps) % 2 == 0:
            assert names_in(folder) == {manifest.NAME, *manifest.read(folder / manifest.NAME)["files"]}
    print(f"{len(steps) // 2} kills")
    assert set(steps[::2]) == {0, 1} and set(steps[1::2]) == {1}


def exported(folder):
    if not (folder / INDEX).exists():
        return None
    shards = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    tensors = {key: each.float().tolist() for name in shards for key, each in load_file(folder / name).items()}
    return json.loads((folder / "config.json").read_text()), tensors


@pytest.mark.parametrize("earlier", [None, "weight_only", "tensorwise"], ids=["first", "same-config", "other-config"])
@pytest.mark.sweep
def test_an_export_is_killed_at_every_step(tmp_path, monkeypatch, earlier):
    monkeypatch.setattr(files, "FILE_BYTES", 4500)
    new = fp8bridge.prepare(mlp(64, 64, 64, seed=1), mode="inference")
    old = fp8bridge.prepare(mlp(64, 64, 64), mode="inference", recipe=earlier)
    for name, model in (("old", old), ("new", new)):
        fp8bridge.export(model, tmp_path / name)
    wanted, found = [earlier and exported(tmp_path / "old"), exported(tmp_path / "new")], []
    (folder := tmp_path / "parent" / "out").mkdir(parents=True)

    def first():
        if earlier:
            shutil.copytree(tmp_path / "old", folder, dirs_exist_ok=True)

    for _ in every_kill(folder, first, lambda: fp8bridge.export(new, folder)):
        found.append(wanted.index(exported(folder)))
        if len(found) % 2 == 0:
            shards = json.loads((folder / INDEX).read_text())["weight_map"].values()
            assert names_in(folder) == {INDEX, "config.json", *shards}
    print(f"{len(found) // 2} kills")
    assert set(found[::2]) == {0, 1} and set(found[1::2]) == {1}


def pretrained(folder):
    """As transformers finds its files."""
    names = ["model.safetensors"] if (folder / "model.safetensors").exists() else []
    if not names:
        return exported(folder)
    tensors = {key: each.float().tolist() for key, each in load_file(folder / names[0]).items()}
    return json.loads((folder / "config.json").read_text()), tensors


WRITERS = {
    "export": fp8bridge.export,
    "single": lambda model, folder: model.save_pretrained(folder),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="3KB"),
}


@pytest.mark.parametrize(
    ("first", "second", "recipe"),
    [
        ("shards", "shards", "weight_only"),
        ("single", "single", "weight_only"),
        ("single", "shards", "weight_only"),
        ("shards", "single", "weight_only"),
        ("shards", "shards", "tensorwise"),
        ("export", "single", "tensorwise"),
        ("single", "export", "tensorwise"),
    ],
)
@pytest.mark.sweep
@pytest.mark.expects_warning("has no tokenizer")
def test_save_pretrained_is_killed_at_every_step(tmp_path, first, second, recipe):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 32}
    old, new = (fp8bridge.prepare(llama(n, **sizes), mode="inference", recipe=r) for n, r in enumerate((recipe, None)))
    WRITERS[first](old, tmp_path / "old")
    WRITERS[second](new, tmp_path / "new")
    wanted, found = [pretrained(tmp_path / each) for each in ("old", "new")], []
    (folder := tmp_path / "parent" / "out").mkdir(parents=True)
    restore = lambda: shutil.copytree(tmp_path / "old", folder, dirs_exist_ok=True)  # noqa: E731
    for _ in every_kill(folder, restore, lambda: WRITERS[second](new, folder)):
        found.append(wanted.index(pretrained(folder)))
        if len(found) % 2 == 0:
            assert len(names := names_in(folder)) == len(names_in(tmp_path / "new")), names
    print(f"{len(found) // 2} kills")
    assert set(found[::2]) == {0, 1} and set(found[1::2]) == {1}


def test_another_config_is_refused_where_the_folder_cannot_be_swapped(tmp_path, monkeypatch):
    old, new = (fp8bridge.prepare(mlp(16, 16), mode="inference", recipe=each) for each in ("rowwise", "tensorwise"))
    fp8bridge.export(old, folder := tmp_path / "out")
    before = exported(folder), names_in(folder)
    with mock.patch.object(swapping, "_exchange", side_effect=OSError("Invalid argument")):
        with pytest.raises(fp8bridge.Error, match=r"another config\.json.*cannot swap.*new folder"):
            fp8bridge.export(new, folder)
        assert (exported(folder), names_in(folder)) == before and list(tmp_path.iterdir()) == [folder]
        fp8bridge.export(old, folder)
    monkeypatch.chdir(folder)
    with pytest.raises(fp8bridge.Error, match="working directory"):
        fp8bridge.export(new, ".")


def test_a_file_that_arrives_during_a_swap_is_kept(tmp_path):
    fp8bridge.export(fp8bridge.prepare(mlp(16, 16), mode="inference"), folder := tmp_path / "out")
    (folder / "latest").symlink_to("logs")
    swap = swapping.swap
    with mock.patch.object(swapping, "swap", lambda folder: ((folder / "late.txt").write_text("late"), swap(folder))):
        fp8bridge.export(fp8bridge.prepare(mlp(16, 16)), folder)
    assert (folder / "late.txt").read_text() == "late" and (folder / "latest").is_symlink()
    assert list(tmp_path.iterdir()) == [folder]


def test_a_config_of_the_users_is_kept_aside(tmp_path):
    (tmp_path / "config.json").write_text('{"mine": 1}')
    with pytest.warns(UserWarning, match="The one that was there is now"):
        fp8bridge.export(fp8bridge.prepare(mlp(16, 16)), tmp_path)
    assert [each.read_text() for each in tmp_path.glob("config.json.*")] == ['{"mine": 1}']


def saves_twice(folder, failure, sizes):
    first, second = (fp8bridge.prepare(mlp(64, 64, 64, seed=seed), mesh=mesh(**sizes)) for seed in (0, 1))
    fp8bridge.save(first, folder, extra=1)
    before, limits = sorted(folder.rglob("[!.]*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    dist.barrier()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096 if dist.get_rank() else limits[0], limits[1]))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if failure == "killed" else signal.SIG_IGN)
    try:
        with pytest.raises(fp8bridge.Error, match=r"Cannot write.*Make room"):
            fp8bridge.save(second, folder, extra=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert sorted(folder.rglob("[!.]*")) == before


def resumes_and_retries(folder, sizes):
    model = fp8bridge.prepare(mlp(64, 64, 64, seed=2), mesh=mesh(**sizes))
    assert fp8bridge.load(model, folder) == 1
    assert_identical(snapshot(model), snapshot(mlp(64, 64, 64)))
    fp8bridge.save(model, folder)
    assert len(list(folder.rglob("*.safetensors"))) == 2, "old and orphaned files are gone"


@pytest.mark.parametrize("sizes", [{"dp_shard": 2}, {"pp": 2, "dp_shard": 1}], ids=["fsdp", "pipeline"])
@pytest.mark.parametrize("failure", ["full", "killed"])
def test_one_rank_fails_and_the_last_checkpoint_stays_whole(two, failure, sizes, tmp_path):
    if failure == "killed":
        with pytest.raises(pytest.fail.Exception, match="rank 1: it crashed"):
            two.run(saves_twice, tmp_path, failure, sizes)
    else:
        two.run(saves_twice, tmp_path, failure, sizes)
    two.run(resumes_and_retries, tmp_path, sizes)


def stops_between_the_stages(folder, sizes):
    stage = mesh(**sizes)["pp"].get_local_rank()
    models = [fp8bridge.prepare(mlp(16, 16 + stage, seed=seed), mesh=mesh(**sizes)) for seed in range(3)]
    fp8bridge.save(models[0], folder, extra=0)
    if dist.get_rank() == 0:
        shutil.copytree(folder / "stage1", folder / "older")
    commit = manifest.commit
    only_the_first = lambda each: commit(each) if each.name == "stage0" else None  # noqa: E731
    for step in (1, 0):  # the second has to finish the first one's commit
        with mock.patch.object(manifest, "commit", only_the_first if step else commit):
            fp8bridge.save(models[step], folder, extra=step)
        assert (folder / "stage1" / manifest.DRAFT).exists() == bool(step)
        assert fp8bridge.load(models[2], folder) == step
        assert_identical(snapshot(models[2]), snapshot(models[step]))
        assert fp8bridge.load(fp8bridge.prepare(mlp(16, 17)), folder / "stage1") == step
        dist.barrier()
    with pytest.raises(fp8bridge.Error, match="do not make one model"):
        fp8bridge.load(mlp(16, 16), folder)
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.copytree(folder / "older", folder / "stage1", dirs_exist_ok=True)
    dist.barrier()
    with pytest.raises(fp8bridge.Error, match="different saves"):
        fp8bridge.load(models[2], folder)


def fails_after_stopping_between_the_stages(folder):
    stages = mesh(pp=2)
    models = [fp8bridge.prepare(mlp(16, 16 + dist.get_rank(), seed=seed), mesh=stages) for seed in range(3)]
    commit, write_draft = manifest.commit, manifest.write_draft
    with mock.patch.object(manifest, "commit", lambda each: commit(each) if each.name == "stage0" else None):
        fp8bridge.save(models[0], folder, extra=0)

    def fill_the_disk_with_the_last_draft(stage, content):
        write_draft(stage, content)
        if stage.name == "stage1":
            raise OSError("No space left on device")

    with (
        mock.patch.object(manifest, "write_draft", fill_the_disk_with_the_last_draft),
        pytest.raises(fp8bridge.Error, match="Make room"),
    ):
        fp8bridge.save(models[1], folder, extra=1)
    assert fp8bridge.load(models[2], folder) == 0
    assert_identical(snapshot(models[2]), snapshot(models[0]))


def test_a_failed_save_keeps_one_that_was_stopped_between_its_stages(two, tmp_path):
    two.run(fails_after_stopping_between_the_stages, tmp_path)


def test_the_first_stage_commits_for_all(two, four, tmp_path):
    two.run(stops_between_the_stages, tmp_path / "whole", {"pp": 2})
    four.run(stops_between_the_stages, tmp_path / "sharded", {"pp": 2, "dp_shard": 2})
