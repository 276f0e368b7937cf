"""`prepare(backend="modelopt")`."""

import copy
import functools
import io
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from checkpoint_checks import SAVED_ON, resumes, saves
from modelopt_scenarios import X, quantize, sparsify
from ranks import mesh, values
from scripts import needs_cpu_fsdp
from sharded_checks import SUMS_GRADIENTS, assert_llama_matches, assert_same_step, both, refused
from support import (
    DATA,
    FP8_OUTPUT,
    data,
    error,
    forward_backward,
    held_bytes,
    label,
    mlp,
    shallow_llama,
    tokens,
)
from torch import nn
from wrapped_checks import WAYS, trains_alike

import fp8bridge
from fp8bridge import kernels
from fp8bridge.kernels.scaling import MX

pytestmark = pytest.mark.skipif(not find_spec("modelopt"), reason="this stack has no ModelOpt")
exact_gradients = pytest.mark.skipif(SUMS_GRADIENTS, reason="this torch's FSDP2 sums gradients on gloo")
prepare = functools.partial(fp8bridge.prepare, backend="modelopt")


@pytest.fixture(autouse=True)
def importable():
    fp8bridge.patch()


def default_config():
    import modelopt.torch.quantization as mtq

    return copy.deepcopy(mtq.FP8_DEFAULT_CFG)


def recipes(mode):
    import modelopt.torch.quantization as mtq

    by_token = hasattr(mtq, "FP8_PER_CHANNEL_PER_TOKEN_CFG")
    last = ["weight_only"] if mode == "inference" else ["mxfp8"] * hasattr(mtq, "MXFP8_DEFAULT_CFG")
    return ["tensorwise", *["rowwise"] * by_token, *last]


def test_mxfp8_has_the_codes_and_scales_of_modelopts_exports():
    tensors = pytest.importorskip("modelopt.torch.quantization.qtensor.mxfp8_tensor")
    edges = torch.tensor([0, 1, 255, 448, 449])[:, None] * torch.linspace(-0.9, 1, 32)
    for x in (edges, *(data(9, 96, seed=seed) * 10.0 ** (3 * seed - 15) for seed in range(10))):
        (theirs, scale), ours = tensors.MXFP8QTensor.quantize(x), kernels.quantize(x, MX)
        assert torch.equal(ours.scale, scale)
        assert torch.equal(ours.codes.view(torch.uint8), theirs._quantized_data.view(torch.uint8))


def mxfp8_in_shards():
    for hidden in (128, 96, 50):
        options, plan = {"backend": "modelopt", "recipe": "mxfp8"}, {"0": "colwise", "2": "rowwise"}
        assert_same_step(*both(mlp(32, hidden, 24), options, mesh(tp=2), plan), X)
    model = fp8bridge.prepare(mlp(32, 96, 24), mesh=mesh(tp=2), tp_plan=plan, **options)
    model[2].input_quantizer.backend = "a kernel of the user's"
    with pytest.raises(fp8bridge.Error, match="shards of 48 columns cut"):
        model(X)


@pytest.mark.expects_warning("cut its blocks")
def test_mxfp8_rounds_as_the_native_backend_also_where_a_shard_cuts_a_block(two):
    if "mxfp8" not in recipes("train"):
        pytest.skip("this ModelOpt has no MXFP8")
    model = prepare(mlp(32, 50), recipe="mxfp8")
    assert error(model(X), fp8bridge.prepare(mlp(32, 50), recipe="mxfp8")(X)) < 1e-5
    trained = model(X)
    assert error(prepare(model, mode="inference")(X), trained) < 1e-5
    two.run(mxfp8_in_shards)


@pytest.mark.parametrize("calibration", [[X], (batch for batch in [X]), [(X,)], [{"input": X}], lambda model: model(X)])
def test_calibration_gives_modelopts_own_result(calibration):
    model = mlp(32, 64, 32)
    parameters, random_state = list(model.parameters()), torch.get_rng_state()
    prepare(model, calibration=calibration)
    assert list(map(id, parameters)) == list(map(id, model.parameters())) and model.training
    assert torch.equal(random_state, torch.get_rng_state())
    got, want = forward_backward(model, X / 2), forward_backward(quantize(mlp(32, 64, 32)), X / 2)
    assert all(torch.equal(got[name], want[name]) for name in want)
    assert "calibrated scales" in str(fp8bridge.report(model)) and "no speed-up" in str(fp8bridge.report(model))


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_every_recipe_with_dynamic_scales_and_pruning(mode):
    for recipe in recipes(mode):
        for sparsity, reference in ((None, mlp(32, 64, 32)), ("2:4", sparsify(mlp(32, 64, 32)))):
            model = prepare(mlp(32, 64, 32), mode=mode, recipe=recipe, sparsity=sparsity)
            assert 0.005 < error(model(9 * X), reference(9 * X)) < 2 * FP8_OUTPUT
            layer = fp8bridge.report(prepare(model, sparsity=sparsity)).layers[0]
            assert (layer.backend, layer.mode, layer.recipe, layer.scales) == ("modelopt", mode, recipe, "dynamic")
            assert layer.sparsity == (sparsity and 0.5)
            assert layer.bytes <= 32 * 64 * (4 if mode == "train" else 1.13)


@pytest.mark.parametrize("calibration", [None, [X]], ids=["dynamic", "calibrated"])
def test_a_trained_model_is_stored_with_its_recipe_and_calibration(calibration, tmp_path):
    model = prepare(mlp(32, 64, 32), calibration=calibration)
    fp8bridge.save(model, tmp_path)
    want, loaded = model(2 * X), prepare(mlp(32, 64, 32, seed=1), mode="inference", recipe="tensorwise")
    fp8bridge.load(loaded, tmp_path)
    for stored in (loaded, fp8bridge.prepare(model, mode="inference")):
        layer = fp8bridge.report(stored).layers[0]
        assert (layer.backend, layer.mode, layer.recipe) == ("modelopt", "inference", "tensorwise")
        assert layer.scales == ("calibrated" if calibration else "dynamic") and layer.bytes <= 1.01 * 32 * 64
        assert error(stored(2 * X), want) < 1e-5


def test_a_masked_model_is_stored_through_a_checkpoint(tmp_path):
    for model, reason in (
        (prepare(mlp(32, 64)), "cannot change that backend or recipe"),
        (prepare(mlp(32, 64), sparsity="2:4"), "masks its weight"),
    ):
        with pytest.raises(fp8bridge.Error, match=rf"{reason}.*fp8bridge\.save"):
            fp8bridge.prepare(model, mode="inference", recipe="weight_only")
        assert fp8bridge.report(model).layers[0].mode == "train"
    fp8bridge.save(model, tmp_path)
    fp8bridge.load(plain := mlp(32, 64, seed=1), tmp_path)
    assert torch.equal(plain[0].weight, sparsify(mlp(32, 64))[0].weight)
    fp8bridge.load(stored := fp8bridge.prepare(mlp(32, 64, seed=1), mode="inference"), tmp_path)
    assert torch.equal(stored(X), fp8bridge.prepare(plain, mode="inference")(X))


def test_stored_weights_give_the_simulated_result_and_survive_modelopts_files():
    import modelopt.torch.opt as mto

    model = prepare(mlp(32, 64, 32), mode="inference", recipe="tensorwise", calibration=[X])
    assert error(model(X), quantize(mlp(32, 64, 32))(X)) < 1e-5
    for source in (model, prepare(mlp(32, 64, 32), calibration=[X], sparsity="2:4", skip="2")):
        mto.save(source, file := io.BytesIO())
        file.seek(0)
        assert error(mto.restore(mlp(32, 64, 32, seed=1), file)(X), source(X)) < 1e-5


def test_the_users_config_skips_and_adoption():
    model = prepare(mlp(32, 64, 32), recipe=default_config(), calibration=[X], skip="2")
    assert fp8bridge.report(model).converted == ["0"] and torch.equal(
        model[2](data(3, 64)), mlp(32, 64, 32)[2](data(3, 64))
    )
    assert torch.equal(model[0](X), quantize(mlp(32, 64, 32))[0](X))
    assert fp8bridge.report(fp8bridge.prepare(quantize(mlp(32, 32)))).layers[0].backend == "modelopt"
    pruned_first = prepare(sparsify(mlp(32, 64, 32)), calibration=[X])
    assert torch.equal(pruned_first(X), prepare(mlp(32, 64, 32), calibration=[X], sparsity="2:4")(X))


def test_compare_counts_what_a_calibrated_scale_clips():
    layer = fp8bridge.compare(prepare(mlp(32, 32), calibration=[X]), mlp(32, 32), 2 * X).layers[0]
    assert layer.input_saturated == (2 * X.abs() > X.abs().max()).float().mean() > 0 and layer.weight_saturated == 0


def test_pruning_after_prepare():
    model = prepare(mlp(32, 64, 32))
    try:
        fp8bridge.prepare(model, sparsity="2:4")
    except fp8bridge.Error as refusal:  # older versions do not allow that order
        assert "Cannot add sparse_magnitude after quantize" in str(refusal)
    else:
        assert torch.equal(model(X), prepare(mlp(32, 64, 32), sparsity="2:4")(X))


def broken_loader():
    yield X
    raise OSError("disk gone")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": lambda model: None}, "calibration is empty"),
        ({"calibration": broken_loader()}, "calibration raised OSError.'disk gone"),
        ({"calibration": [X[:, :5]], "sparsity": "2:4"}, "calibration raised"),
        ({"calibration": [X, X / 0], "sparsity": "2:4"}, "NaN or inf at 0.input_quantizer"),
        ({"calibration": X}, "Put it in a list"),
        ({"calibration": [X], "mode": "inference"}, "no scale to calibrate"),
        ({"sparsity": "1:4"}, "'2:4' or None"),
        ({"recipe": "blockwise"}, "backend='native'"),
    ],
)
def test_refusals_leave_the_model_as_it_was(options, message):
    model = mlp(32, 64, 32)
    refused(message, model, None, backend="modelopt", **options)
    assert torch.equal(model(X), mlp(32, 64, 32)(X))
    assert torch.equal(prepare(model, calibration=[X])(X), quantize(mlp(32, 64, 32))(X))


def test_a_config_for_another_format_is_refused():
    import modelopt.torch.quantization as mtq

    refused("not FP8", mlp(32, 32), None, backend="modelopt", recipe=mtq.INT8_DEFAULT_CFG)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp(32, 32, seed=seed) for seed in range(3))

    def forward(self, x, index):
        return self.experts[index](x)


def calibrates_over_the_mesh_alone():
    rank, pair = dist.get_rank(), mesh(pp=2, dp_shard=2)
    batches = [(X * (1 + rank), 0)] * (1 + rank) + [(X * 7, 1)] * (rank == 1)
    model = prepare(Experts(), mesh=pair, calibration=batches)
    amaxes = [each[0].input_quantizer.amax for each in model.experts]
    assert amaxes[0] == (X * (2 if rank < 2 else 4)).abs().max() and amaxes[2] is None
    assert amaxes[1] == (X * 7).abs().max() if rank < 2 else amaxes[1] is None
    refused("calibration is empty", mlp(32, 32), mesh(), backend="modelopt", calibration=[X] * rank)
    refused("NaN or inf", mlp(32, 32), mesh(), backend="modelopt", calibration=[X / rank])


def calibrates_a_sharded_model():
    from scripts import shard

    if version("nvidia-modelopt").startswith("0.31."):
        return refused("shard the model after quantization", shard(mlp(32, 64, 32)), None, backend="modelopt")
    model = prepare(shard(mlp(32, 64, 32)), calibration=[X * (1 + index) for index in range(1 + dist.get_rank())])
    assert torch.equal(model(X), prepare(mlp(32, 64, 32), calibration=[X * index for index in (1, 2, 3, 4)])(X))


@needs_cpu_fsdp
@pytest.mark.parametrize("check", [calibrates_over_the_mesh_alone, calibrates_a_sharded_model])
def test_ranks_with_different_batches(four, check):
    four.run(check)


def layer_matches(options, sizes, style, is_sparse):
    x = data(2, 5, 192) * torch.linspace(3, 1, 192)
    can_calibrate = options["mode"] == "train" or options["recipe"] == "tensorwise"
    more = {"sparsity": "2:4", "calibration": [x] if can_calibrate else None} if is_sparse else {}
    sharded, whole = both(mlp(192, 192), options | more, mesh(**sizes), {"0": style})
    assert_same_step(sharded, whole, x)
    assert torch.equal(values(sharded[0]._parameters["weight"]), values(whole[0]._parameters["weight"]))
    assert options["mode"] == "train" or held_bytes(sharded[0].weight) <= 1.1 * 192 * 192 / mesh(**sizes).size()


MODELOPT = [
    {"backend": "modelopt", "mode": mode, "recipe": name}
    for mode in ("train", "inference")
    for name in ("tensorwise", "rowwise")
]
MODELOPT += [{"backend": "modelopt", "mode": "inference", "recipe": "weight_only"}]


@exact_gradients
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("style", ["colwise_gather_output", "rowwise_split_input"])
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param({"tp": 4}, marks=pytest.mark.covers("TP")),
        pytest.param({"dp_shard": 2, "tp": 2}, marks=pytest.mark.covers("TP + FSDP2")),
    ],
    ids=str,
)
@pytest.mark.parametrize("options", MODELOPT, ids=label)
@pytest.mark.pairwise(quick=0)
def test_one_layer_under_tp(four, options, sizes, style, is_sparse):
    four.run(layer_matches, options, sizes, style, is_sparse)


@needs_cpu_fsdp
@pytest.mark.covers(*WAYS)
@pytest.mark.parametrize("options", MODELOPT, ids=label)
@pytest.mark.expects_warning("FSDP1 cannot shard")
def test_data_parallel_training(four, options):
    four.run(trains_alike, options)


def sparse_llama_matches(sizes, more):
    options = {"backend": "modelopt", "sparsity": "2:4"} | more

    def pruned():
        return sparsify(shallow_llama(tie_word_embeddings=False))

    model = fp8bridge.prepare(shallow_llama(tie_word_embeddings=False), mesh=mesh(**sizes), **options)
    assert_llama_matches(model, options, sizes, pruned)
    assert {layer.sparsity for layer in fp8bridge.report(model).layers} == {0.5}


@exact_gradients
@pytest.mark.parametrize("more", [{}, {"calibration": [tokens(4, 8)]}], ids=["dynamic", "calibrated"])
@pytest.mark.parametrize("sizes", [{"dp_shard": 2, "tp": 2}, {"dp_replicate": 2, "dp_shard": 2}], ids=str)
def test_a_sparse_llama_on_a_2x2_mesh(four, sizes, more):
    four.run(sparse_llama_matches, sizes, more)


@exact_gradients
@pytest.mark.parametrize(
    "more", [{"sparsity": "2:4"}, {"mode": "inference", "recipe": "tensorwise"}], ids=["sparse", "stored"]
)
@pytest.mark.expects_warning("measured with its earlier weights")  # the norms of the stored model train
def test_checkpoints_keep_amaxes_and_masks(three, four, more, tmp_path):
    options = {"backend": "modelopt", "calibration": [tokens(4, 8)]} | more
    four.run(saves, options, tmp_path)
    resumes(options, tmp_path, None)
    three.run(resumes, options, tmp_path, {"dp_shard": 3})
    for sizes in ({"dp_shard": 4}, SAVED_ON):
        four.run(resumes, options, tmp_path, sizes)
    if "sparsity" in more:
        with pytest.raises(fp8bridge.Error, match="differ in sparsity"):
            fp8bridge.load(prepare(shallow_llama()), tmp_path / "run")


def stored_amaxes_come_back(folder):
    options = {"mode": "inference", "recipe": "tensorwise", "mesh": mesh()}
    source, target = (prepare(mlp(32, 64, 32, seed=n), calibration=[X * 3**n], **options) for n in range(2))
    fp8bridge.save(source, folder)
    fp8bridge.load(target, folder)
    assert torch.equal(target(2 * X), source(2 * X))
    assert {each.scales for each in fp8bridge.report(target).layers} == {"calibrated"}


@exact_gradients
def test_a_checkpoint_keeps_the_amaxes_of_a_stored_model(two, tmp_path):
    two.run(stored_amaxes_come_back, tmp_path)


def test_a_sparse_run_resumes_from_the_meta_device(tmp_path):
    fp8bridge.save(source := prepare(mlp(32, 64, 32), sparsity="2:4", calibration=[X]), tmp_path)
    with torch.device("meta"):
        model = mlp(32, 64, 32)
    fp8bridge.load(prepare(model, sparsity="2:4"), tmp_path)
    assert torch.equal(model(X), source(X))
    fp8bridge.save(prepare(mlp(32, 64, 32), mode="inference"), tmp_path)
    with pytest.raises(fp8bridge.Error, match="has 2:4 sparsity, and was saved with none"):
        fp8bridge.load(prepare(mlp(32, 64, 32), mode="inference", sparsity="2:4"), tmp_path)


def test_a_smoothed_model_is_not_exported(tmp_path):
    model = prepare(mlp(32, 32), calibration=[X])
    model[0].input_quantizer.pre_quant_scale = torch.full((32,), 2.0)
    with pytest.raises(fp8bridge.Error, match=r"rescaled or rotated input.*no serving format holds"):
        fp8bridge.export(model, tmp_path)


def cut_groups():
    plan = {"0": "rowwise_split_input"}
    refused("cut a group of 4", mlp(64, 32), mesh(tp=3), backend="modelopt", sparsity="2:4", tp_plan=plan)


@exact_gradients
def test_no_shard_cuts_a_group_of_four(three):
    three.run(cut_groups)


def test_a_custom_checkpoint_passes_for_mxfp8_only_if_it_is_from_before_that_name(tmp_path):
    from modelopt.torch import quantization as mtq

    from fp8bridge.adapters.modelopt import quantizers

    if not hasattr(mtq, "MXFP8_DEFAULT_CFG"):
        pytest.skip("this ModelOpt has no MXFP8")
    saved, x = fp8bridge.prepare(mlp(32, 32), "modelopt", recipe="mxfp8"), data(3, 32)
    for release in ("release_1", "release_2/models"):
        model = fp8bridge.prepare(mlp(32, 32, seed=1), "modelopt", recipe="mxfp8")
        fp8bridge.load(model, DATA / release / "modelopt_mxfp8")
        assert torch.equal(model(x), saved(x))
    config = {"quant_cfg": quantizers.config_for("tensorwise")["quant_cfg"], "algorithm": None}
    custom = fp8bridge.prepare(mlp(32, 32), "modelopt", recipe=config)
    custom[0].input_quantizer.disable()
    fp8bridge.save(custom, tmp_path)
    with pytest.raises(fp8bridge.Error, match="saved with mode='train', recipe='custom'"):
        fp8bridge.load(model, tmp_path)


@pytest.mark.parametrize("config", ["FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG"])
def test_a_compressed_model_is_adopted_with_its_codes(config, tmp_path):
    import modelopt.torch.quantization as mtq

    if not (hasattr(mtq, "compress") and hasattr(mtq, config)):
        pytest.skip("this ModelOpt cannot make one")
    fp8bridge.patch()

    def compressed(seed):
        model = mtq.quantize(mlp(32, 64, 32, seed=seed), getattr(mtq, config), lambda each: each(data(16, 32)))
        mtq.compress(model)
        return model

    model, x = compressed(0), data(5, 32, seed=1)
    want, codes = model(x), model[0].weight.data.view(torch.uint8).clone()
    with pytest.raises(fp8bridge.Error, match="already has"):
        fp8bridge.prepare(model, "native")
    assert hasattr(model[0].weight, "metadata") and torch.equal(model(x), want)
    layers = fp8bridge.report(fp8bridge.prepare(model)).layers
    assert [(each.backend, each.mode) for each in layers] == [("modelopt", "inference")] * 2
    assert torch.equal(model[0].weight.codes.view(torch.uint8), codes) and error(model(x), want) < 1e-5
    fp8bridge.save(model, tmp_path)
    fp8bridge.load(other := fp8bridge.prepare(compressed(1)), tmp_path)
    assert torch.equal(other(x), model(x)) and torch.equal(copy.deepcopy(model)(x), model(x))


@pytest.mark.parametrize("scales", [{"block_sizes": {-1: 96, -2: 96}}, {"block_sizes": {-1: 64}}, {"axis": 1}], ids=str)
def test_a_compressed_model_keeps_the_blocks_of_its_config(scales):
    import modelopt.torch.quantization as mtq

    if not isinstance(mtq.FP8_DEFAULT_CFG["quant_cfg"], list):
        pytest.skip("this ModelOpt has another form of config")
    model, x = mlp(192, 192), data(5, 192)
    model[0].weight.data[:96, :96] *= 20
    weights = {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": (4, 3), **scales}}
    mtq.compress(
        mtq.quantize(model, {"quant_cfg": [{"quantizer_name": "*", "enable": False}, weights], "algorithm": None})
    )
    want = model(x)
    assert error(fp8bridge.prepare(model)(x), want) < 1e-5 and fp8bridge.report(model).layers[0].mode == "inference"
