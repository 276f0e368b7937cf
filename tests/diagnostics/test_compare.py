"""`compare`."""

import copy
import json
import math

import pytest
import torch
import torch.distributed as dist
from ranks import mesh
from sharded_checks import replica
from support import EVERY, STORED, TRAINED, data, error, label, llama, mlp, tokens

import fp8bridge
from fp8bridge.diagnostics.layer_errors import Comparison, LayerError


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.covers("one process")
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_a_layers_figure_is_its_own_error(options):
    reference, x = mlp(64, 48, 32), data(9, 64)
    model = fp8bridge.prepare(copy.deepcopy(reference), **options)
    result, hidden = fp8bridge.compare(model, reference, x), model[:2](x)
    wanted = {"0": error(model[0](x), reference[0](x)), "2": error(model[2](hidden), reference[2](hidden))}
    assert {each.name: each.snr_db for each in result.layers} == pytest.approx(
        {k: -20 * math.log10(v) for k, v in wanted.items()}, abs=1e-3
    )
    assert result.output_snr_db == pytest.approx(-20 * math.log10(error(model(x), reference(x))), abs=1e-3)
    assert result.skip == [] and "No layer stands out" in str(result) and model.training and not model[0]._forward_hooks


def test_an_outlier_shows_and_its_skip_list_cures_it():
    reference, x = mlp(64, 64, 64, 64), data(9, 64)
    reference[2].weight.data[:, 0], reference[0].weight.data[0], reference[0].bias.data[0] = 1e7, 0, 0
    result = fp8bridge.compare(fp8bridge.prepare(copy.deepcopy(reference)), reference, (x,))
    assert result.layers[0].weight_flushed == 63 / 64 and result.skip == ["2"] and "skip=['2']" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["layers"][0]["name"] == "2"
    cured = fp8bridge.compare(fp8bridge.prepare(copy.deepcopy(reference), skip=result.skip), reference, x)
    assert cured.output_snr_db > result.output_snr_db + 10


def test_the_plot_maps_each_layer_by_block_and_kind_and_marks_outliers():
    found = {"model.layers.1.mlp.experts.7.w1": (5.0, 0.375), "model.layers.1.mlp.experts.10.w1": (28.0, 0.125)}
    found |= {f"model.layers.{block}.attn.q": (29.0 + block, 2**block / 16) for block in range(3)}
    found["model.head"] = math.inf, 0.0
    result = Comparison([LayerError(name, db, 0, 0, 0, 0, effect) for name, (db, effect) in found.items()], [], 20)
    axes = result.plot().axes[0]
    kinds = [label.get_text() for label in axes.get_yticklabels()]
    assert kinds == ["head", "layers.*.attn.q", "layers.*.mlp.experts.*.w1"]
    assert axes.images[0].get_array().tolist() == [[0.5, None, None], [6.25, 12.5, 25], [None, 50, None]]
    assert axes.collections[0].get_offsets().tolist() == [[1, 2]]
    assert result.plot(["model.layers.2.attn.q"]).axes[0].collections[0].get_offsets().tolist() == [[2, 1]]


def test_a_sound_layer_is_not_skipped_because_others_are_better():
    reference = mlp(64, 64, 64, 64)
    for index in (0, 4):
        reference[index].bias.data += 1  # exact, and larger than the product
    result = fp8bridge.compare(fp8bridge.prepare(copy.deepcopy(reference)), reference, data(9, 64))
    worst, second, _ = sorted(each.snr_db for each in result.layers)
    assert 26 < worst < second - 3 and result.skip == []


def test_refusals():
    model = fp8bridge.prepare(mlp(16, 16))
    for pair, message in (
        ((mlp(16, 16), model), "first model has no FP8"),
        ((model, model), "copy the model"),
        ((model, mlp(16, 8)), "no layer 0"),
    ):
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.compare(*pair, data(2, 16))


def sharded_matches(options):
    sizes = {"dp_shard": 2, "tp": 2}
    model = fp8bridge.prepare(llama(), mesh=mesh(**sizes), **options)
    got = fp8bridge.compare(model, llama(), {"input_ids": tokens(2, 8, replica(sizes)[0])})
    want = fp8bridge.compare(
        fp8bridge.prepare(llama(), **options), llama(), torch.cat([tokens(2, 8, n) for n in (0, 1)])
    )
    figures = [{each.name: each.snr_db for each in result.layers} for result in (got, want)]
    assert len(figures[0]) == 14 and figures[0] == pytest.approx(
        figures[1], abs=0.01 if options["recipe"] == "weight_only" else 1
    )
    everyones = [None] * 4
    dist.all_gather_object(everyones, got.to_dict())
    assert all(each == everyones[0] for each in everyones)


@pytest.mark.parametrize("options", [STORED[0], TRAINED[1]], ids=label)
def test_on_a_sharded_model(four, options):
    four.run(sharded_matches, options)
