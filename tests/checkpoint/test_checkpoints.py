"""`save` and `load`."""

import collections
import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checkpoint_checks import assert_identical, memory, resumes, saves, snapshot
from ranks import mesh, values
from sharded_checks import warns_once
from support import DATA, EVERY, STORED, TRAINED, data, error, label, llama, mlp, shallow_llama, tokens

import fp8bridge

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's", "cut its blocks")


@pytest.mark.parametrize("options", [*TRAINED[:1], TRAINED[4], *STORED], ids=label)
@pytest.mark.pairwise(quick=1)
def test_saved_on_2x2_and_loaded_on_other_meshes(three, four, options, tmp_path):
    four.run(saves, options, tmp_path)
    resumes(options, tmp_path, None)
    three.run(resumes, options, tmp_path, {"dp_shard": 3})
    four.run(resumes, options, tmp_path, {"dp_shard": 4})
    four.run(resumes, options, tmp_path, {"dp_shard": 2, "tp": 2})


def resumes_with_its_head_in_fp8(options, sizes, is_tied, folder):
    def start(seed, **more):
        model = shallow_llama(seed, tie_word_embeddings=is_tied)
        fp8bridge.prepare(model, mesh=mesh(**sizes), **options, **more)
        return model, torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(model, optimizer, seed):
        model(tokens(2, 8, seed), labels=tokens(2, 8, seed), use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    source, resumed = start(0, include="lm_head"), start(1)
    step(*source, 0)
    step(*resumed, 0)
    fp8bridge.save(source[0], folder, optimizer=source[1])
    with warns_once("lm_head changes between float and FP8"):
        fp8bridge.load(resumed[0], folder, optimizer=resumed[1])
    for number in (1, 2):
        step(*source, number)
        step(*resumed, number)
    assert_identical(snapshot(*resumed), snapshot(*source))
    assert "lm_head" in fp8bridge.report(resumed[0]).converted


@pytest.mark.parametrize("options", TRAINED, ids=label)
@pytest.mark.parametrize("sizes", [{"dp_shard": 2}, {"tp": 2}], ids=str)
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.pairwise(quick=1)
def test_a_head_that_trained_in_fp8_does_so_again_without_being_named(two, options, sizes, is_tied, tmp_path):
    two.run(resumes_with_its_head_in_fp8, options, sizes, is_tied, tmp_path)


def left_out_its_stored_head(backend, sizes, folder):
    def build(head_factor=1, **more):
        model = shallow_llama(tie_word_embeddings=False)
        model.lm_head.weight.data *= head_factor
        return fp8bridge.prepare(model, backend, mesh(**sizes), mode="inference", recipe="tensorwise", **more)

    source, same, other = build(include="lm_head"), build(), build(head_factor=1.1)
    fp8bridge.save(source, folder, stored_weights=False)
    with warns_once("lm_head changes between float and FP8"):
        fp8bridge.load(same, folder)
    assert_identical(snapshot(same), snapshot(source))
    with warns_once("lm_head changes"), pytest.raises(fp8bridge.Error, match=r"other values in lm_head\.weight\."):
        fp8bridge.load(other, folder)
    assert fp8bridge.report(other).skipped["lm_head"] == "output head"


@pytest.mark.parametrize(("backend", "sizes"), [("native", {"dp_shard": 2}), ("torchao", {"tp": 2})], ids=str)
def test_a_float_head_stands_for_the_stored_one_that_a_checkpoint_left_out(two, backend, sizes, tmp_path):
    two.run(left_out_its_stored_head, backend, sizes, tmp_path)


def test_a_head_that_was_left_out_gets_its_static_scale(tmp_path):
    def build(**more):
        model = shallow_llama(tie_word_embeddings=False)
        return fp8bridge.prepare(model, mode="inference", recipe="tensorwise", **more)

    source, model = build(include="lm_head", calibration=[tokens(2, 8, seed=1)]), build()
    fp8bridge.save(source, tmp_path, stored_weights=False)
    with pytest.warns(fp8bridge.Fp8Warning, match="lm_head changes between float and FP8"):
        fp8bridge.load(model, tmp_path)
    assert model.lm_head.weight.recipe.input_scale == source.lm_head.weight.recipe.input_scale is not None
    assert torch.equal(model(tokens(2, 8)).logits, source(tokens(2, 8)).logits)


@pytest.mark.parametrize("recipe", ["weight_only", "tensorwise", "rowwise", "blockwise"])
def test_stored_weights_load_into_another_backend(recipe, tmp_path):
    source = fp8bridge.prepare(mlp(200, 259), "torchao", mode="inference", recipe=recipe)
    fp8bridge.save(source, tmp_path)
    target = fp8bridge.prepare(mlp(200, 259, seed=1), "native", mode="inference", recipe=recipe)
    assert fp8bridge.load(target, tmp_path) is None
    assert torch.equal(target[0].weight.dequantize(), source[0].weight.dequantize())
    assert sum(path.stat().st_size for path in tmp_path.glob("*.safetensors")) < 1.1 * 200 * 259


def odd_shards(options, folder):
    def build(seed, **sizes):
        plan = {"0": "rowwise_split_input"} if "tp" in sizes else "auto"
        return fp8bridge.prepare(mlp(259, 131, 1, seed=seed), mesh=mesh(**sizes), tp_plan=plan, **options)

    source = build(0, dp_shard=2, tp=2)
    for is_merged in (False, True):
        if is_merged:  # each shard then has scales of its own
            source[0].weight.to_local().mul_(1 + dist.get_rank())
        fp8bridge.save(source, folder)
        for target in (build(1, dp_shard=4), build(1, tp=4), fp8bridge.prepare(mlp(259, 131, 1, seed=1), **options)):
            fp8bridge.load(target, folder)
            assert_identical(snapshot(target), snapshot(source))
            assert error(target(data(5, 259)), source(data(5, 259))) < 1e-5
        dist.barrier()


@pytest.mark.parametrize("options", [STORED[0], STORED[1], STORED[3], STORED[7]], ids=label)
@pytest.mark.pairwise(quick=1)
def test_uneven_and_empty_shards_and_scales_that_differ_by_shard(four, options, tmp_path):
    four.run(odd_shards, options, tmp_path)


def test_extra_comes_back_as_it_was(tmp_path):
    optimizer = torch.optim.SGD((model := fp8bridge.prepare(mlp(16, 16))).parameters())
    extra = {
        "step": 7,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9]).state_dict(),
        (1, "key"): [float("inf"), 0.1, None, True, b"\0", {2}, "é", collections.OrderedDict(a=(1,))],
    }
    arrays = {"random": torch.get_rng_state(), "numpy": np.arange(3, dtype=np.uint32), "empty": torch.ones(0, 2)}
    fp8bridge.save(model, tmp_path, extra=[extra, arrays])
    got, got_arrays = fp8bridge.load(model, tmp_path)
    assert got == extra and type(got["scheduler"]["milestones"]) is collections.Counter
    assert all(type(got_arrays[k]) is type(v) and (got_arrays[k] == v).all() for k, v in arrays.items())
    with pytest.raises(fp8bridge.Error, match=r"extra/'x' is a MultiStepLR.*state_dict"):
        fp8bridge.save(model, tmp_path, extra={"x": torch.optim.lr_scheduler.MultiStepLR(optimizer, [])})


def under_wrappers(folder):
    model = torch.nn.parallel.DistributedDataParallel(fp8bridge.prepare(mlp(16, 16)))
    fp8bridge.save(torch.compile(model), folder, extra=torch.tensor(dist.get_rank()))
    assert [path.stat().st_size > 4 * 16 * 16 for path in sorted(folder.glob("rank*"))] == [True, False]
    assert fp8bridge.load(model, folder) == dist.get_rank()
    other = fp8bridge.prepare(mlp(16, 16, seed=1))
    with warns_once("extra of its own"):
        assert fp8bridge.load(other, folder) == 0
    assert_identical(snapshot(other), snapshot(model.module))
    dist.barrier()
    fp8bridge.save(later := fp8bridge.prepare(mlp(16, 16, seed=2)), folder)  # with no mesh, each rank saves by itself
    dist.barrier()
    fp8bridge.load(other, folder)
    assert_identical(snapshot(other), snapshot(later))


def test_ddp_and_an_extra_for_each_rank(two, tmp_path):
    two.run(under_wrappers, tmp_path)


def with_a_pending_sum(folder):
    from torch.distributed.tensor import DTensor, Partial

    model = fp8bridge.prepare(mlp(16, 16), mesh=mesh())
    optimizer = torch.optim.SGD(model.parameters())
    term = torch.full((1,), 1.0 + dist.get_rank())
    optimizer.state[model[0].weight]["norm"] = DTensor.from_local(term, mesh(), [Partial()])
    with pytest.raises(fp8bridge.Error, match="must be a torch optimizer"):
        fp8bridge.save(model, folder, optimizer=optimizer if dist.get_rank() else "AdamW")
    fp8bridge.save(model, folder, optimizer=optimizer)
    optimizer.state.clear()
    fp8bridge.load(model, folder, optimizer=optimizer)
    assert optimizer.state[model[0].weight]["norm"] == 3


def test_optimizer_state_that_is_a_sum_over_ranks(two, tmp_path):
    two.run(with_a_pending_sum, tmp_path)


def with_torchs_own_checkpoints(options, folder):
    import torch.distributed.checkpoint as dcp

    source, target = (fp8bridge.prepare(shallow_llama(seed), mesh=mesh(dp_shard=2, tp=2), **options) for seed in (0, 1))
    dcp.save(source.state_dict(), checkpoint_id=folder)
    dcp.load(state := target.state_dict(), checkpoint_id=folder)
    target.load_state_dict(state)
    assert_identical(snapshot(target), snapshot(source))


@pytest.mark.parametrize("options", [TRAINED[0], STORED[0], STORED[3], STORED[5]], ids=label)
@pytest.mark.pairwise(quick=2)
def test_torch_distributed_checkpoint_still_works(four, options, tmp_path):
    four.run(with_torchs_own_checkpoints, options, tmp_path)


def edit_manifest(folder, change):
    content = json.loads((folder / "fp8bridge.json").read_text())
    change(content)
    (folder / "fp8bridge.json").write_text(json.dumps(content))


def last_file(folder):
    return sorted(folder.glob("*.safetensors"))[-1]


DAMAGE = {
    "is truncated or damaged: it has 9 bytes": lambda folder: os.truncate(last_file(folder), 9),
    r"rank1.*is missing": lambda folder: last_file(folder).unlink(),
    "no safetensors file": lambda folder: last_file(folder).write_bytes(bytes(last_file(folder).stat().st_size)),
    "fp8bridge.json is truncated": lambda folder: os.truncate(folder / "fp8bridge.json", 50),
    "fp8bridge.json is missing": lambda folder: (folder / "fp8bridge.json").unlink(),
    "fp8bridge.json is damaged": lambda folder: edit_manifest(folder, lambda content: content.pop("ties")),
    "format 3.*Upgrade": lambda folder: edit_manifest(folder, lambda content: content.update(format=3)),
    "fails its checksum": lambda folder: edit_manifest(folder, lambda content: content.update(format=1)),
    "does not exist": shutil.rmtree,
}


def refusals(root):
    def build(*widths, seed=1, **options):
        return fp8bridge.prepare(mlp(*widths or (16, 16, 16), seed=seed), mesh=mesh(), **options)

    def refuses(message, model, folder=root / "good", **options):
        before = snapshot(model)
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.load(model, folder, **options)
        assert_identical(snapshot(model), before)

    source = build(seed=0)
    fp8bridge.save(source, root / "good", optimizer=torch.optim.AdamW(source.parameters()))
    refuses(r"another model's checkpoint: 2\.(weight|bias) is", build(16, 16, 32))
    refuses("another model's checkpoint: it lacks 4.bias", build(16, 16, 16, 16))
    refuses("another recipe.*'tensorwise'.*'rowwise'", build(recipe="rowwise"))
    refuses("another recipe: 2 .*has float", build(skip="2"))
    refuses("AdamW.*not of a SGD", model := build(), optimizer=torch.optim.SGD(model.parameters()))
    refuses("Build it after prepare", build(), optimizer=torch.optim.AdamW(source.parameters()))
    for index, (message, damage) in enumerate(DAMAGE.items()):
        copy = shutil.copytree(root / "good", root / f"{index}-{dist.get_rank()}")
        if dist.get_rank() == 1:  # only this rank can see it
            damage(copy)
        refuses(message, build(), copy)
    with pytest.raises(fp8bridge.Error, match="different paths"):
        fp8bridge.save(source, root / str(dist.get_rank()))


def test_refusals_reach_every_rank_and_change_nothing(two, tmp_path):
    two.run(refusals, tmp_path)


def from_a_float_folder(options, sizes, folder):
    with torch.device("meta"):
        model = shallow_llama()
    fp8bridge.prepare(model, mesh=sizes and mesh(**sizes), **options)
    assert fp8bridge.load(model, folder) is None
    want = fp8bridge.prepare(shallow_llama(), **options)
    assert_identical(snapshot(model), snapshot(want))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert error(model(tokens(2, 8)).logits, want(tokens(2, 8)).logits) < (0.05 if sizes and "tp" in sizes else 1e-5)


@pytest.mark.parametrize("options", [TRAINED[0], *EVERY[5:9], STORED[5]], ids=label)
@pytest.mark.pairwise(quick=2)
def test_a_hugging_face_folder_into_a_meta_model(four, options, tmp_path):
    shallow_llama().save_pretrained(tmp_path / "one")
    shallow_llama().save_pretrained(tmp_path / "several", max_shard_size="50KB")
    (tmp_path / "several" / "._model.safetensors.index.json").write_bytes(b"\0\5")
    from_a_float_folder(options, None, tmp_path / "one")
    four.run(from_a_float_folder, options, {"dp_shard": 4}, tmp_path / "one")
    four.run(from_a_float_folder, options, {"dp_shard": 2, "tp": 2}, tmp_path / "several")


def test_a_float_folder_that_does_not_fit_is_refused(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="50KB")
    with torch.device("meta"):
        models = [fp8bridge.prepare(llama(**sizes)) for sizes in ({"num_hidden_layers": 3}, {"vocab_size": 64}, {})]
    for model, message in zip(models, ("it lacks model.layers.2", r"is \[128, 64\], not", "is truncated"), strict=True):
        if message == "is truncated":
            os.truncate(last_file(tmp_path), 300)
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.load(model, tmp_path)
        assert all(each.is_meta for each in model.parameters())


WIDE = functools.partial(llama, hidden_size=1024, intermediate_size=4096, num_hidden_layers=4)


def memory_stays_low(mode, folder):
    with torch.device("meta"):
        model = WIDE()
    fp8bridge.prepare(model, mesh=mesh(), mode=mode)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    fp8bridge.load(model, folder)
    share, largest = sum(layer.bytes for layer in fp8bridge.report(model).layers), 4 * 1024 * 4096
    assert memory("VmHWM") - before <= 2 * (share + largest), (memory("VmHWM") - before) / (share + largest)
    assert values(model.model.layers[3].mlp.up_proj.weight).std().item() == pytest.approx(0.02, rel=0.01)


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's record of peak memory")
def test_loading_from_meta_holds_little_more_than_a_share(four, tmp_path):
    WIDE().save_pretrained(tmp_path)
    for mode in ("inference", "train"):
        four.run(memory_stays_low, mode, tmp_path)


def test_format_1_still_loads():
    """Written by two ranks, after one step."""
    want = fp8bridge.prepare(mlp(16, 24, 8), mode="inference", recipe="blockwise", skip="2")
    model = fp8bridge.prepare(mlp(16, 24, 8, seed=1), mode="inference", recipe="blockwise", skip="2")
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (model, want)]
    want(data(4, 16)).sum().backward()
    optimizers[1].step()
    assert fp8bridge.load(model, DATA / "format_1", optimizer=optimizers[0]) == {"step": 1, "loss": 0.5}
    got, wanted = snapshot(model, optimizers[0]), snapshot(want, optimizers[1])
    assert got.keys() == wanted.keys() and all(error(got[name], wanted[name]) < 1e-5 for name in wanted)


def as_pipeline_stages(folder):
    over, rank = mesh(pp=2, dp_shard=1), dist.get_rank()
    for seed, sliced in ((rank, over), (rank + 2, over["dp_shard"])):
        fp8bridge.save(source := fp8bridge.prepare(mlp(16, 16, seed=seed), mesh=sliced), folder)
        fp8bridge.load(target := fp8bridge.prepare(mlp(16, 16, seed=9), mesh=sliced), folder)
        assert_identical(snapshot(target), snapshot(source))
    if rank == 0:
        fp8bridge.save(fp8bridge.prepare(mlp(16, 16)), folder / "shared")
    dist.barrier()
    if rank == 1:
        with pytest.raises(fp8bridge.Error, match="Other ranks have saved another model"):
            fp8bridge.save(fp8bridge.prepare(mlp(16, 16, 16)), folder / "shared")


def test_pipeline_stages_do_not_overwrite_each_other(two, tmp_path):
    two.run(as_pipeline_stages, tmp_path)


def test_a_lost_tie_is_refused(tmp_path):
    fp8bridge.save(fp8bridge.prepare(llama()), tmp_path)
    with pytest.raises(fp8bridge.Error, match="tie_weights"):
        fp8bridge.load(fp8bridge.prepare(llama(tie_word_embeddings=False)), tmp_path)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_neox"])
@pytest.mark.expects_warning("will have the recipe", "of the weights are in FP8", "has no tokenizer")
def test_folders_whose_weights_transformers_renames_or_stacks(kind, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=128, num_hidden_layers=1, num_local_experts=11, **sizes)
    (source := AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    fp8bridge.load(fp8bridge.prepare(model, mode="inference"), tmp_path)
    assert torch.equal(model(tokens(2, 8)).logits, fp8bridge.prepare(source, mode="inference")(tokens(2, 8)).logits)
    fp8bridge.export(model, tmp_path / "export")
    fp8bridge.load(
        again := fp8bridge.prepare(AutoModelForCausalLM.from_config(config), mode="inference"), tmp_path / "export"
    )
    assert torch.equal(again(tokens(2, 8)).logits, model(tokens(2, 8)).logits)
