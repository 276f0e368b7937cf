"""Damaged checkpoints: a load ends in the saved state, or in an `Error` that names the file, with nothing changed."""

import io
import json
import random
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoint_checks import assert_identical, snapshot, stepped
from ranks import mesh
from support import DATA, mlp

import fp8bridge
from fp8bridge.checkpoint import files
from fp8bridge.tensor.wrappers import unpack


def run(seed, **options):
    """Stored weights, float ones and an optimizer."""
    return stepped(
        fp8bridge.prepare(mlp(16, 24, 8, seed=seed), mode="inference", recipe="blockwise", skip="2", **options)
    )


def outcome(folder, damaged, want, target):
    before = snapshot(*target)
    try:
        fp8bridge.load(target[0], folder, optimizer=target[1])
    except fp8bridge.Error as error:
        assert damaged is None or damaged.name in str(error)
        assert_identical(snapshot(*target), before)
        return "refused"
    if want is not None:
        assert_identical(snapshot(*target), want)
    return "loaded"


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def test_500_bit_flips(tmp_path):
    model, optimizer = run(0)
    fp8bridge.save(model, tmp_path, optimizer=optimizer, extra={"random": torch.arange(9)})
    paths, draw, outcomes = [tmp_path / "fp8bridge.json", *tmp_path.glob("rank*")], random.Random(0), []
    want, target = snapshot(model, optimizer), run(1)
    for _ in range(500):
        flip(path := draw.choice(paths), bit := draw.randrange(8 * path.stat().st_size))
        outcomes.append(outcome(tmp_path, path, want, target))
        target = target if outcomes[-1] == "refused" else run(1)
        flip(path, bit)
    print(f"{outcomes.count('refused')} refused, {outcomes.count('loaded')} loaded the saved state")
    assert outcomes.count("refused") > 490, "nearly every bit counts"


def test_a_damaged_manifest_of_format_1_changes_nothing_when_it_is_refused(tmp_path):
    """It has no checksum, so a flip may also load."""
    path, draw = Path(shutil.copytree(DATA / "format_1", tmp_path / "copy"), "fp8bridge.json"), random.Random(0)
    outcomes = []
    for _ in range(100):
        flip(path, bit := draw.randrange(8 * path.stat().st_size))
        outcomes.append(outcome(path.parent, None, None, run(1)))
        flip(path, bit)
    assert outcomes.count("refused") > 50


def test_a_manifest_that_an_editor_has_saved_again_loads(tmp_path):
    model, optimizer = run(0)
    fp8bridge.save(model, tmp_path, optimizer=optimizer, extra="é")
    text = json.dumps(json.loads((path := tmp_path / "fp8bridge.json").read_bytes()), indent=2, ensure_ascii=False)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert outcome(tmp_path, None, snapshot(model, optimizer), run(1)) == "loaded"


def swaps(folder):
    for seed in (0, 2):
        model, optimizer = run(seed, mesh=mesh())
        fp8bridge.save(model, folder / str(seed), optimizer=optimizer)
    (own,), (other,) = ((folder / seed).glob("rank1*") for seed in "02")
    if dist.get_rank() == 0:
        assert own.stat().st_size == other.stat().st_size
        shutil.copy(other, own)
    dist.barrier()
    assert outcome(folder / "0", own, None, run(1, mesh=mesh())) == "refused"


def test_a_file_of_another_save_is_refused_on_every_rank(two, tmp_path):
    two.run(swaps, tmp_path)


def checks_its_own_rows(folder):
    model = fp8bridge.prepare(mlp(64, 64, seed=1), mesh=mesh())
    with (
        mock.patch.object(files, "CHUNK_BYTES", 1024),
        mock.patch.object(files, "checksum", wraps=files.checksum) as crc,
    ):
        fp8bridge.load(model, folder / "good")
        assert sum(len(call.args[0]) for call in crc.call_args_list if len(call.args) > 1) == 4 * (32 * 64 + 64)
        with pytest.raises(fp8bridge.Error, match=r"0\.weight fails its checksum"):
            fp8bridge.load(model, folder / "bad")


def test_a_rank_checks_the_rows_that_it_reads(two, tmp_path):
    with mock.patch.object(files, "CHUNK_BYTES", 1024):
        fp8bridge.save(fp8bridge.prepare(mlp(64, 64)), tmp_path / "good")
    (path,) = shutil.copytree(tmp_path / "good", tmp_path / "bad").glob("rank*")
    flip(path, 8 * (path.stat().st_size - 1000))
    two.run(checks_its_own_rows, tmp_path)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_code_in_format_1_is_refused(tmp_path, code):
    path = min(shutil.copytree(DATA / "format_1", tmp_path / "copy").glob("rank*"))
    content = bytearray(path.read_bytes())
    size = int.from_bytes(content[:8], "little")
    content[8 + size + json.loads(content[8 : 8 + size])["0.weight"]["data_offsets"][0]] = code
    path.write_bytes(content)
    with pytest.raises(fp8bridge.Error, match=f"{path.name}.*NaN code"):
        fp8bridge.load(run(1)[0], path.parent)


@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_a_nan_code_is_neither_saved_nor_unpickled_nor_adopted(tmp_path, backend):
    model = fp8bridge.prepare(mlp(16, 16), backend, mode="inference")
    unpack(model[0].weight).codes.view(torch.uint8)[3, 3] = 0x7F
    torch.save(model.state_dict(), file := io.BytesIO())
    (other := mlp(16, 16))[0].weight = model[0].weight
    for attempt in (
        lambda: fp8bridge.save(model, tmp_path),
        lambda: torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        lambda: fp8bridge.prepare(other),
    ):
        with pytest.raises(fp8bridge.Error, match="NaN code"):
            attempt()


@pytest.mark.parametrize("moment", ["check_size", "read"])
def test_a_load_during_a_save(tmp_path, moment):
    (old, new), upstream, calls = map(run, (0, 2)), getattr(files, moment), []
    fp8bridge.save(old[0], tmp_path, optimizer=old[1])

    def overtaken(*args):
        calls.append(args)
        if len(calls) == 1:
            saver = threading.Thread(target=fp8bridge.save, args=(new[0], tmp_path), kwargs={"optimizer": new[1]})
            saver.start()
            saver.join()
        return upstream(*args)

    with mock.patch.object(files, moment, overtaken):
        got = outcome(tmp_path, tmp_path / "fp8bridge.json", snapshot(*old), run(1))
    assert got == ("loaded" if moment == "read" else "refused"), "a file that is open outlives its name"


@pytest.mark.parametrize("call", [fp8bridge.save, fp8bridge.load, fp8bridge.export])
def test_a_url_is_refused_and_a_tilde_is_expanded(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    fp8bridge.save(model := fp8bridge.prepare(mlp(16, 16)), tmp_path / "home" / "old")
    for url in ("s3://bucket/run", Path("gs://bucket/run")):
        with pytest.raises(fp8bridge.Error, match="bucket/run is a URL"):
            call(model, url)
    call(model, "~/old" if call is fp8bridge.load else "~/new")
    assert [each.name for each in tmp_path.iterdir()] == ["home"]
    assert (tmp_path / "home" / "new").exists() or call is fp8bridge.load
