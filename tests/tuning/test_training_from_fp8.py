"""Training sees its updates whatever grid the weights came from, and what is shipped has the codes that it saw."""

import copy
import dataclasses
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
import tuning
from expert_checks import OwnExperts, moe
from ranks import mesh, values
from support import data, error, label, mlp, shallow_llama, tokens
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from tuning import forward_weight

import fp8bridge
from fp8bridge.tensor import dither
from fp8bridge.tensor.recipes import STORAGE, TRAINING
from fp8bridge.tensor.wrappers import is_fp8

pytestmark = pytest.mark.expects_warning(
    "The same recipe runs on fp8bridge's", "has no tokenizer", "cut its blocks", "expands MXFP8", "vLLM cannot load"
)
IDS = tokens(8, 32)
NATIVE = [{"backend": "native", "mode": "train", "recipe": each} for each in TRAINING]
OTHERS = [
    {"backend": backend, "mode": "train", "recipe": each}
    for backend in ("torchao", "modelopt")
    for each in ("tensorwise", "rowwise", "mxfp8")
]


def dense():
    return shallow_llama(hidden_size=128, intermediate_size=256, initializer_range=0.05).eval()


def experts(family="qwen3_moe"):
    return moe(family, hidden_size=128, moe_intermediate_size=128, head_dim=32, initializer_range=0.05).eval()


@functools.cache
def _expanded(build, recipe):
    return tuning.twin_for_tuning(fp8bridge.prepare(build(), mode="inference", recipe=recipe), build())


def expanded(build, recipe):
    """Returns a float model with the values of an FP8 file, in which only the weights that were FP8 train."""
    return copy.deepcopy(_expanded(build, recipe))


def fall_in_loss(model):
    start = tuning.loss(model, IDS).item()
    return start - tuning.loss(tuning.train(model, IDS, 4, 4e-5), IDS).item()


@functools.cache
def fall_in_float(build, recipe):
    return fall_in_loss(expanded(build, recipe))


def assert_same_weights(got, want):
    pairs = zip(got.named_parameters(), want.parameters(), strict=True)
    assert [name for (name, a), b in pairs if not torch.allclose(values(a), values(b), rtol=1e-6, atol=0)] == []


@pytest.mark.parametrize("build", [dense, experts])
@pytest.mark.parametrize("trained", TRAINING)
@pytest.mark.parametrize("stored", STORAGE)
@pytest.mark.pairwise(quick=3)
def test_the_loss_falls_as_in_float(stored, trained, build):
    model = fp8bridge.prepare(expanded(build, stored), recipe=trained)
    share = fall_in_loss(model) / fall_in_float(build, stored)
    print(f"{stored}, {trained}, {build.__name__}: {share:.2f}")
    assert 0.8 < share < 1.25
    if stored == trained:
        want = model(IDS).logits
        assert error(fp8bridge.prepare(model, mode="inference", recipe=stored)(IDS).logits, want) < 1e-5


@pytest.mark.parametrize("build", [dense, experts])
@pytest.mark.parametrize("options", OTHERS, ids=label)
@pytest.mark.pairwise(quick=1)
def test_the_loss_falls_on_every_backend(options, build):
    model = fp8bridge.prepare(expanded(build, options["recipe"]), **options)
    assert 0.8 < fall_in_loss(model) / fall_in_float(build, options["recipe"]) < 1.25


def layer_from(recipe, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(256, 256, bias=False))
    model[0].weight.data = data(256, 256) * 0.05
    if recipe is not None:
        model[0].weight.data = fp8bridge.prepare(copy.deepcopy(model), mode="inference", recipe=recipe)[0].weight + 0
    return model.to(dtype)


def updated(model, size=3e-4):
    model[0].weight.data += (data(256, 256, seed=1) * size).to(model[0].weight.dtype)
    return model


def emulated(recipe):
    from torchao.float8 import Float8LinearConfig

    return {
        "backend": "torchao",
        "recipe": dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True),
    }


@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", [*NATIVE, *OTHERS], ids=label)
@pytest.mark.pairwise(quick=5)
def test_the_first_forward_has_the_files_codes_and_later_ones_the_update(options, held):
    want = layer_from(options["recipe"])[0].weight.detach()
    model = fp8bridge.prepare(layer_from(options["recipe"], held).float(), **options)
    start, first = model[0].weight.detach().clone(), forward_weight(model[0])
    assert torch.allclose(first, want, rtol=torch.finfo(held).eps + 1e-6, atol=0)
    update = updated(model)[0].weight.detach() - start
    assert tuning.kept(first, forward_weight(model[0]), update) == pytest.approx(1, abs=0.12)
    assert torch.equal(model[0].weight, start + data(256, 256, seed=1) * 3e-4), "the floats gain no noise"


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_own_kernels_get_the_same_codes(recipe):
    models = [updated(fp8bridge.prepare(layer_from(recipe), **each)) for each in (emulated(recipe), {"recipe": recipe})]
    assert error(*(forward_weight(each[0]) for each in models)) < 1e-6
    for each in models:
        each(data(16, 256)).backward(data(16, 256))
    assert error(*(each[0].weight.grad for each in models)) < 1e-5


def converted_by_torchao(is_sharded):
    from torch.distributed.fsdp import fully_shard
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    model = convert_to_float8_training(layer_from("tensorwise"), config=config)
    model = fully_shard(model, mesh=mesh()) if is_sharded else model
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    fp8bridge.prepare(model)
    want = fp8bridge.prepare(layer_from("tensorwise"))
    for each, stepping in ((model, optimizer), (want, torch.optim.SGD(want.parameters(), 1.0))):
        each(data(16, 256)).backward(data(16, 256, seed=1) * 1e-4)
        stepping.step()
    assert error(model(torch.eye(256)), want(torch.eye(256))) < 1e-3
    stored = [fp8bridge.prepare(each, mode="inference", recipe="tensorwise") for each in (model, want)]
    assert error(*(each(torch.eye(256)) for each in stored)) < 1e-3


def test_a_weight_that_torchao_would_gather_in_fp8_is_dithered_too(two):
    converted_by_torchao(False)
    two.run(converted_by_torchao, True)


@pytest.mark.parametrize("backend", ["native", "modelopt"])
def test_a_transposed_layer(tmp_path, backend):
    from transformers.pytorch_utils import Conv1D

    def build():
        model = nn.Sequential(Conv1D(256, 256))
        model[0].weight.data = updated(layer_from("rowwise"))[0].weight.data.t().contiguous()
        return model

    want = forward_weight(updated(fp8bridge.prepare(layer_from("rowwise"), recipe="rowwise"))[0])
    model = fp8bridge.prepare(build(), backend, recipe="rowwise")
    assert error(model(torch.eye(256)).t(), want) < 1e-5
    if backend == "native":
        fp8bridge.save(model, tmp_path)
        fp8bridge.load(loaded := fp8bridge.prepare(build(), mode="inference"), tmp_path)
        assert error(values(loaded[0].weight).t(), want) < 1e-5


def test_an_empty_shard():
    assert dither.quantize(torch.zeros(32, 0), STORAGE["rowwise"].weight).codes.shape == (32, 0)


def test_weights_in_bf16_see_their_updates():
    model = fp8bridge.prepare(layer_from("blockwise", torch.bfloat16), recipe="blockwise")
    start, first = model[0].weight.detach().float(), forward_weight(model[0])
    assert error(first, start) < 2**-8
    update = updated(model)[0].weight.detach() - start
    assert tuning.kept(first, forward_weight(model[0]), update) == pytest.approx(1, abs=0.12)


def test_a_file_whose_scales_are_powers_of_two_keeps_them():
    model = layer_from(None)
    model[0].weight.data = (model[0].weight.data * 2**10).to(torch.float8_e4m3fn).float() / 2**10
    want = model[0].weight.detach().clone()
    assert torch.allclose(forward_weight(fp8bridge.prepare(model, recipe="blockwise")[0]), want, rtol=1e-6, atol=0)


@pytest.mark.parametrize("source", ["file", "floats"])
@pytest.mark.parametrize("options", [*NATIVE, *OTHERS[:5]], ids=label)
@pytest.mark.pairwise(quick=4)
def test_every_way_of_shipping_gives_the_codes_of_the_last_forward(tmp_path, options, source):
    model = updated(fp8bridge.prepare(layer_from(options["recipe"] if source == "file" else None), **options))
    want, stored = forward_weight(model[0]), options | {"mode": "inference"}
    fp8bridge.export(model, tmp_path / "export")
    fp8bridge.load(exported := layer_from(None), tmp_path / "export")
    fp8bridge.save(model, tmp_path / "run")
    fp8bridge.load(loaded := fp8bridge.prepare(layer_from(None), **stored), tmp_path / "run")
    for each in (exported, loaded, fp8bridge.prepare(model, **stored)):
        assert torch.allclose(values(each[0].weight), want, rtol=1e-6, atol=0)
    assert is_fp8(loaded[0].weight) and is_fp8(model[0].weight)


def test_a_float_save_of_a_light_tuning_gets_the_same_codes_later():
    model = updated(fp8bridge.prepare(layer_from("blockwise"), recipe="blockwise"))
    (floats := layer_from(None)).load_state_dict(model.state_dict())
    stored = fp8bridge.prepare(floats, mode="inference", recipe="blockwise")
    assert torch.allclose(values(stored[0].weight), forward_weight(model[0]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_stored_experts_equal_the_trained_ones(tmp_path, family):
    build = functools.partial(experts, family)
    model = tuning.train(fp8bridge.prepare(expanded(build, "blockwise"), recipe="blockwise"), IDS, 2, 4e-5)
    want, stored = model(IDS).logits, {"mode": "inference", "recipe": "blockwise"}
    fp8bridge.save(model, tmp_path)
    fp8bridge.load(loaded := fp8bridge.prepare(build(), **stored), tmp_path)
    assert error(fp8bridge.prepare(model, **stored)(IDS).logits, want) < 1e-5
    assert_same_weights(loaded, model)


def test_experts_of_your_own_see_their_updates():
    def build():
        return nn.ModuleDict({"experts": OwnExperts()})

    stored = {"mode": "inference", "recipe": "tensorwise"}
    floats = tuning.twin_for_tuning(fp8bridge.prepare(build(), include="experts", **stored), build())
    model, inputs = fp8bridge.prepare(floats, include="experts"), (data(48, 32), torch.tensor([16, 16, 16]))
    before = model.experts(*inputs)
    model.experts.w2.data += model.experts.w2.data.abs() * 0.01
    want = model.experts(*inputs)
    assert error(want, before) > 0.02, "a tenth of the codes have moved, where the nearest would all have grown by 1%"
    assert error(fp8bridge.prepare(model, **stored).experts(*inputs), want) < 1e-5


def nearest(weight):
    model = fp8bridge.prepare(layer_from(None))
    model[0].weight.data.copy_(weight)
    return forward_weight(model[0])


def test_the_decision_follows_the_values_that_are_loaded(tmp_path):
    far = updated(fp8bridge.prepare(layer_from("tensorwise")), 4e-3)
    want = forward_weight(far[0])
    assert error(want, nearest(far[0].weight)) > 0.01, "it is still dithered"
    fp8bridge.save(far, tmp_path)
    fp8bridge.load(resumed := fp8bridge.prepare(layer_from(None)), tmp_path)
    (from_the_file := fp8bridge.prepare(layer_from("tensorwise"))).load_state_dict(far.state_dict())
    for each in (resumed, from_the_file, copy.deepcopy(far), pickle.loads(pickle.dumps(far))):
        assert torch.equal(forward_weight(each[0]), want)

    far.load_state_dict({"0.weight": (other := data(256, 256, seed=5))})
    assert torch.equal(forward_weight(far[0]), nearest(other))
    far.load_state_dict(layer_from("tensorwise").state_dict())
    assert torch.equal(forward_weight(updated(far, 4e-3)[0]), want)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_model_that_is_filled_in_place(device):
    model = fp8bridge.prepare(nn.Sequential(nn.Linear(256, 256, bias=False, device=device))).to_empty(device="cpu")
    model[0].weight.data.copy_(layer_from("tensorwise")[0].weight)
    model[0].weight.grad = data(256, 256, seed=1) * -3e-4
    torch.optim.SGD(model.parameters(), 1.0).step()
    want = updated(fp8bridge.prepare(layer_from("tensorwise")))
    assert torch.equal(forward_weight(model[0]), forward_weight(want[0]))


@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_it_compiles_whole(backend):
    torch.compiler.reset()
    model = updated(
        fp8bridge.prepare(layer_from("tensorwise"), **emulated("tensorwise") if backend == "torchao" else {})
    )
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert error(compiled(data(16, 256)), model(data(16, 256))) < 1e-6


def test_no_float_copy_of_a_dithered_weight_is_held():
    from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig
    from torchao.quantization.quantize_.common import KernelPreference

    config = MXFP8TrainingOpConfig(kernel_preference=KernelPreference.EMULATED)
    for options in ({"recipe": "mxfp8"}, {"backend": "torchao", "recipe": config}):
        model, saved = updated(fp8bridge.prepare(layer_from("mxfp8", torch.bfloat16), **options)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            model(data(32, 256, dtype=torch.bfloat16).requires_grad_())
        assert {each.data_ptr() for each in saved if each.numel() >= 256 * 256} == {model[0].weight.data_ptr()}


def lightly_tuned(model):
    for seed, each in enumerate(each for each in model.parameters() if each.requires_grad):
        each.data += data(*each.shape, seed=seed) * 1e-4
    return model


def sharded_like_one_process(options, sizes, build, folder):
    stored = options | {"mode": "inference"}
    whole = fp8bridge.prepare(lightly_tuned(expanded(build, options["recipe"])), **options)
    model = fp8bridge.prepare(build(), mesh=mesh(**sizes), **options)
    if dist.get_rank() == 0:
        fp8bridge.save(whole, folder)
    dist.barrier()
    fp8bridge.load(model, folder)
    direct = fp8bridge.prepare(lightly_tuned(expanded(build, options["recipe"])), mesh=mesh(**sizes), **options)
    for each in (model, direct) if "tp" not in sizes else ():  # split sums flip the roundings of later inputs
        assert error(values(each(IDS).logits), whole(IDS).logits) < 1e-4
    fp8bridge.prepare(whole, **stored)
    for each in (model, direct):
        assert_same_weights(fp8bridge.prepare(each, **stored), whole)


@pytest.mark.parametrize(
    ("sizes", "build"), [({"dp_shard": 2}, dense), ({"tp": 2}, dense), ({"dp_shard": 2}, experts), ({"ep": 2}, experts)]
)
@pytest.mark.parametrize("options", NATIVE, ids=label)
@pytest.mark.pairwise(quick=2)
def test_a_sharded_model_sees_what_one_process_does(two, tmp_path, options, sizes, build):
    two.run(sharded_like_one_process, options, sizes, build, tmp_path)


def split_layers_have_the_same_codes(options, dtype):
    def build():
        model = mlp(192, 192)
        stored = fp8bridge.prepare(copy.deepcopy(model), mode="inference", recipe=options["recipe"])
        model = tuning.twin_for_tuning(stored, model).to(dtype)
        model[0].weight.data[:, :20] += (data(192, 20) * 1e-3).to(dtype)  # on one rank alone, if split by inputs
        model[0].bias = None
        return model

    for style in ("colwise", "rowwise"):
        whole = fp8bridge.prepare(build(), **options)
        model = fp8bridge.prepare(build(), mesh=mesh(tp=2), tp_plan={"0": style}, **options)
        x = torch.eye(192, dtype=dtype)
        got = model(x.chunk(2, 1)[dist.get_rank()] if style == "rowwise" else x)
        want = whole(x).chunk(2, 1)[dist.get_rank()] if style == "colwise" else whole(x)
        assert error(got, want) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [*NATIVE, *OTHERS[3:5]], ids=label)
@pytest.mark.pairwise(quick=2)
def test_a_split_layer_has_the_codes_of_one_process(two, options, dtype):
    two.run(split_layers_have_the_same_codes, options, dtype)


def stored_as_the_policy_rounds(source):
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    model = fp8bridge.prepare(updated(layer_from(source)), mesh=mesh(), fsdp=options, recipe="mxfp8")
    want = model(torch.eye(256)).detach().t().float()
    assert torch.equal(values(fp8bridge.prepare(model, mode="inference", recipe="mxfp8")[0].weight), want)


@pytest.mark.parametrize("source", ["mxfp8", None])
def test_mixed_precision_rounds_first_for_storing_too(two, source):
    two.run(stored_as_the_policy_rounds, source)
