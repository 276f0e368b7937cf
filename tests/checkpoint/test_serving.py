"""From training to serving: through a checkpoint, or by a second `prepare`."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from checkpoint_checks import assert_identical, snapshot
from ranks import mesh
from sharded_checks import gathered_bytes
from support import STORED, TRAINED, error, label, mlp, shallow_llama, tokens
from torch import nn

import fp8bridge
from fp8bridge.tensor.recipes import STORAGE, TRAINING

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")

X = tokens(2, 8)


def trained(sizes=None, **options):
    """With a float model of the same weights."""
    model = fp8bridge.prepare(shallow_llama(tie_word_embeddings=False), mesh=sizes and mesh(**sizes), **options)
    model(X, labels=X, use_cache=False).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    (floats := shallow_llama(1, tie_word_embeddings=False)).load_state_dict(snapshot(model))
    return model, floats


def stored_like(floats, training, serving):
    """Stores floats in one process. Where they have trained in the same blocks, they keep the codes of that."""
    blocks = TRAINING[training.get("recipe", "tensorwise")].output.b.block
    if blocks == STORAGE[serving.get("recipe") or "weight_only"].weight.block:
        fp8bridge.prepare(floats, **training)
    return fp8bridge.prepare(floats, **serving)


def assert_serves(got, want, sizes=None):
    assert_identical(snapshot(got), snapshot(want))
    with torch.no_grad():
        assert error(got(X).logits, want(X).logits) <= (0.05 if "tp" in (sizes or ()) else 1e-6)
    reports = fp8bridge.report(got), fp8bridge.report(want)
    assert reports[0].skipped == reports[1].skipped
    assert [each.recipe for each in reports[0].layers] == [each.recipe for each in reports[1].layers]


def through_a_checkpoint(options, sizes, folder):
    model, floats = trained(sizes and {"dp_shard": 4})
    fp8bridge.save(model, folder)
    fp8bridge.load(plain := shallow_llama(2, tie_word_embeddings=False), folder)
    assert_identical(snapshot(plain), snapshot(floats))
    with torch.device("meta"):
        target = shallow_llama(tie_word_embeddings=False)
    options = options | {"include": "model.embed_tokens"}
    fp8bridge.load(fp8bridge.prepare(target, mesh=sizes and mesh(**sizes), **options), folder)
    assert_serves(target, stored_like(floats, {}, options), sizes)


@pytest.mark.parametrize("options", STORED, ids=label)
@pytest.mark.expects_warning("cut its blocks")
@pytest.mark.pairwise(quick=1)
def test_a_training_checkpoint_loads_into_a_float_model_or_a_stored_one(four, options, tmp_path):
    through_a_checkpoint(options, None, tmp_path / "one")
    four.run(through_a_checkpoint, options, {"dp_shard": 2, "tp": 2}, tmp_path / "four")


def test_diverged_weights_are_not_stored_and_stored_ones_do_not_train(tmp_path):
    model, stored = fp8bridge.prepare(mlp(16, 16)), fp8bridge.prepare(mlp(16, 16), mode="inference")
    model[0].weight.data[1, 1] = float("inf")
    fp8bridge.save(model, tmp_path)
    with pytest.raises(fp8bridge.Error, match=r"0\.weight in .* holds NaN or inf"):
        fp8bridge.load(stored, tmp_path)
    with pytest.raises(fp8bridge.Error, match="NaN or inf"):
        fp8bridge.prepare(model, mode="inference")
    assert fp8bridge.report(model).layers[0].mode == "train"
    fp8bridge.save(stored, tmp_path)
    with pytest.raises(fp8bridge.Error, match="another recipe"):
        fp8bridge.load(model, tmp_path)
    with pytest.raises(fp8bridge.Error, match="cannot change"):
        fp8bridge.prepare(stored, mode="train")


def stores_in_place(options, sizes, serving):
    choice = {"skip": "*.0.mlp", "include": "lm_head"}
    model, floats = trained(sizes, **options, **choice)
    assert fp8bridge.prepare(model, mode="inference", **serving) is model
    want = stored_like(floats, options | choice, options | {"mode": "inference", "recipe": None} | serving | choice)
    assert_serves(model, want, sizes)
    assert isinstance(model.lm_head, nn.Linear) and not hasattr(model.lm_head, "fp8_recipe")
    if sizes is None:
        assert type(model.lm_head) is nn.Linear and vars(model.lm_head).keys() == vars(want.lm_head).keys()
        torch.save(copy.deepcopy(model), file := io.BytesIO())
        assert_serves(torch.load(io.BytesIO(file.getvalue()), weights_only=False), want)
    elif "dp_shard" in sizes:
        fresh = fp8bridge.prepare(
            shallow_llama(tie_word_embeddings=False), mesh=mesh(**sizes), mode="inference", **serving | choice
        )
        sizes_sent = []
        for each in (model, fresh):
            each.reshard()
            with gathered_bytes() as sent, torch.no_grad():
                each(X)
            sizes_sent.append(sum(sent))
        assert sizes_sent[0] == sizes_sent[1] > 0


@pytest.mark.parametrize("options", TRAINED, ids=label)
@pytest.mark.parametrize("serving", [{}, {"backend": "native", "recipe": "blockwise"}], ids=["default", "chosen"])
def test_a_second_prepare_stores_a_trained_model(options, serving):
    stores_in_place(options, None, serving)


@pytest.mark.parametrize("sizes", [{"dp_shard": 4}, {"dp_shard": 2, "tp": 2}], ids=str)
@pytest.mark.parametrize("options", TRAINED, ids=label)
@pytest.mark.expects_warning("cut its blocks")
@pytest.mark.pairwise(quick=2)
def test_a_second_prepare_stores_a_sharded_model(four, options, sizes):
    four.run(stores_in_place, options, sizes, {})


def stores_and_shards():
    model, floats = trained()
    fp8bridge.prepare(model, mesh=mesh(), mode="inference")
    assert_serves(model, fp8bridge.prepare(floats, mode="inference"))
    assert {layer.placement for layer in fp8bridge.report(model).layers} == {
        f"Shard(dim=0) over {dist.get_world_size()}"
    }


def test_it_can_add_a_mesh_as_well(two):
    two.run(stores_and_shards)


def test_a_layer_whose_forward_someone_has_wrapped_is_refused():
    model = fp8bridge.prepare(mlp(16, 16))
    forward = model[0].forward
    model[0].forward = lambda x: forward(x)
    with pytest.raises(fp8bridge.Error, match=r"wrapped its forward.*fp8bridge\.save"):
        fp8bridge.prepare(model, mode="inference")
