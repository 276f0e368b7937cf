"""After any two writers have used a folder, it reads as the later one's weights, or the second was refused."""

import itertools
import json
from unittest import mock

import pytest
import torch
from published_files import logits, pretrained
from safetensors.torch import save_file
from support import error, flux, flux_loss, llama

import fp8bridge
from fp8bridge.io import model_folder


def stored(seed, build=llama, **options):
    return fp8bridge.prepare(build(seed).eval(), mode="inference", **options)


OURS = {
    "save": fp8bridge.save,
    "export": fp8bridge.export,
    "single": lambda model, folder: model.save_pretrained(folder),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="40KB"),
}
UPSTREAMS = {"floats": lambda model, folder: stored(model.seed).dequantize().save_pretrained(folder)}


def contents(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(OURS | UPSTREAMS, repeat=2)))
@pytest.mark.expects_warning("has no tokenizer")
def test_two_writers(tmp_path, first, second):
    models, writers = [stored(seed) for seed in range(2)], OURS | UPSTREAMS
    for seed, each in enumerate(models):
        each.seed = seed
    (tmp_path / "notes.txt").write_text("mine")
    writers[first](models[0], tmp_path)
    before, kinds = contents(tmp_path), [each if each in ("save", "floats") else "model" for each in (first, second)]
    if second in OURS and kinds[0] != kinds[1]:
        with pytest.raises(fp8bridge.Error, match="folder"):
            writers[second](models[1], tmp_path)
        assert contents(tmp_path) == before
        writer, want = first, logits(models[0])
    else:
        writers[second](models[1], tmp_path)
        writer, want = second, logits(models[1])
    fp8bridge.load(fresh := stored(2), tmp_path)
    assert error(logits(fresh), want) < 1e-5 and (tmp_path / "notes.txt").read_text() == "mine"
    if writer != "save":
        assert error(logits(pretrained(tmp_path, quantization_config=fp8bridge.Fp8Config())), want) < 1e-5


def test_a_checkpoint_beside_later_weights_is_resumed_by_its_manifests_path(tmp_path):
    optimizer = torch.optim.SGD((model := llama()).parameters(), 0.1)
    fp8bridge.save(model, tmp_path, optimizer=optimizer, extra=7)
    llama(1).save_pretrained(tmp_path)
    with pytest.raises(fp8bridge.Error, match="pass that file's path"):
        fp8bridge.load(model, tmp_path, optimizer=optimizer)
    optimizer = torch.optim.SGD((fresh := llama(2)).parameters(), 0.1)
    assert fp8bridge.load(fresh, tmp_path / "fp8bridge.json", optimizer=optimizer) == 7
    assert torch.equal(logits(fresh), logits(model))


@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "from an older release"])
@pytest.mark.expects_warning("has no tokenizer")
def test_a_shard_that_the_user_has_listed_is_not_ours(tmp_path, has_record):
    fp8bridge.export(stored(0), tmp_path)
    if not has_record:
        (tmp_path / model_folder.RECORD).unlink()
    index = json.loads(text := (path := tmp_path / model_folder.INDEX).read_text())
    save_file({"mtp.weight": torch.ones(4)}, tmp_path / "mtp.safetensors")
    path.write_text(json.dumps(index | {"weight_map": index["weight_map"] | {"mtp.weight": "mtp.safetensors"}}))
    before = contents(tmp_path)
    with pytest.raises(fp8bridge.Error, match=r"no record of writing mtp\.safetensors"):
        fp8bridge.export(stored(1), tmp_path)
    assert contents(tmp_path) == before
    path.write_text(text.replace("\n", "\r\n"))
    fp8bridge.export(stored(1), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2 and (tmp_path / "mtp.safetensors").exists()


def test_a_file_of_ours_that_was_replaced_is_no_longer_ours(tmp_path):
    stored(0).save_pretrained(tmp_path)
    llama(1).save_pretrained(tmp_path)
    with pytest.raises(fp8bridge.Error, match=r"no record of writing model\.safetensors"):
        stored(2).save_pretrained(tmp_path)


def test_a_write_that_fails_changes_nothing(tmp_path):
    stored(0).save_pretrained(tmp_path)
    before = contents(tmp_path)
    full = mock.patch("transformers.modeling_utils.safe_save_file", side_effect=OSError("No space left on device"))
    with full, pytest.raises(OSError, match="No space"):
        stored(1, recipe="rowwise").save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_shards_are_replaced_where_there_are_no_hard_links(tmp_path):
    OURS["shards"](stored(0), tmp_path)
    names = contents(tmp_path).keys()
    with mock.patch("os.link", side_effect=OSError("Operation not supported")):
        OURS["shards"](stored(1), tmp_path)
    fp8bridge.load(fresh := stored(2), tmp_path)
    assert contents(tmp_path).keys() == names and torch.equal(logits(fresh), logits(stored(1)))


@pytest.mark.parametrize("size", ["40KB", "1GB"])
def test_variants_are_saved_or_refused(tmp_path, size):
    for seed in range(2):
        stored(seed).save_pretrained(tmp_path, variant="fp8-e4m3", max_shard_size=size)
    back = pretrained(tmp_path, variant="fp8-e4m3", quantization_config=fp8bridge.Fp8Config())
    assert error(logits(back), logits(stored(1))) < 1e-5
    with pytest.raises(fp8bridge.Error, match="letters, digits"):
        stored(0).save_pretrained(tmp_path / "other", variant="v1.2", max_shard_size=size)


def test_diffusers_shards_and_variants(tmp_path):
    def read(**options):
        return flux_loss(
            type(flux()).from_pretrained(tmp_path, quantization_config=fp8bridge.Fp8Config(), **options), 0
        )

    models = [stored(seed, flux) for seed in range(4)]
    models[0].save_pretrained(tmp_path, variant="ema", max_shard_size="100KB")
    for model, size in zip(models[1:], ("100KB", "1GB", "100KB"), strict=True):
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert error(read(), flux_loss(model, 0)) < 1e-6 > error(read(variant="ema"), flux_loss(models[0], 0))
    with pytest.raises(fp8bridge.Error, match=r"another model \(.*ema"):
        stored(0, flux, recipe="rowwise").save_pretrained(tmp_path)
