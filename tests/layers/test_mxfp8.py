"""MXFP8 against torchao's own, and on the paths that only this recipe has. Others are tested with every recipe."""

import copy
import io
from unittest import mock

import kernel_checks as checks
import pytest
import torch
from cuda_rules import strict_scaled_mm
from ranks import mesh
from sharded_checks import AllReduces, assert_same_step, both, gathered_bytes
from support import ROUNDING, data, error, forward_backward, held_bytes, mlp
from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode, to_mx
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import quantize_
from torchao.quantization.quantize_.common import KernelPreference

import fp8bridge
from fp8bridge import kernels, patches
from fp8bridge.kernels import devices, reference, scaled_mm, swizzle
from fp8bridge.kernels.scaling import E4M3, FLOAT_DTYPES, MX
from fp8bridge.migrations.checkpoints import recipe_names

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")

BF16, EMULATED = torch.bfloat16, {"kernel_preference": KernelPreference.EMULATED}
modes = pytest.mark.parametrize("mode", ["train", "inference"])
backends = pytest.mark.parametrize("backend", ["native", "torchao"])


def rounded(x):
    """By torchao, along each row."""
    padded = torch.nn.functional.pad(x.detach(), (0, -x.shape[1] % 32)).contiguous()
    scale, codes = to_mx(padded, E4M3, 32, ScaleCalculationMode.RCEIL)
    return (codes.double() * scale.double().repeat_interleave(32, 1))[:, : x.shape[1]]


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_codes_and_scales_are_torchaos(dtype):
    seeded = [checks.uneven(50, 256, seed, dtype) * 10.0 ** (3 * seed - 15) for seed in range(10)]
    for x in (*seeded, checks.mx_edges_match("cpu").to(dtype)):
        scale, codes = to_mx(x, E4M3, 32, ScaleCalculationMode.RCEIL)
        for got in (kernels.quantize(x, MX), reference.quantize(x, MX)):
            assert torch.equal(got.scale, scale.view(torch.uint8))
            is_number = ~codes.float().isnan()
            assert torch.equal(got.codes.float().isnan(), ~is_number)
            assert torch.equal(got.codes.view(torch.uint8)[is_number], codes.view(torch.uint8)[is_number])


@backends
@pytest.mark.parametrize(("count", "inputs", "outputs"), [(64, 96, 32), (1, 33, 50), (45, 7, 130)])
def test_each_product_multiplies_casts_of_the_float_originals(backend, count, inputs, outputs):
    layer = fp8bridge.prepare(torch.nn.Linear(inputs, outputs, bias=False), backend, recipe="mxfp8")
    x, grad, weight = checks.uneven(count, inputs, 0).requires_grad_(), checks.uneven(count, outputs, 4), layer.weight
    (out := layer(x)).backward(grad)
    assert error(out, rounded(x) @ rounded(weight).t()) < 1e-5
    assert error(x.grad, rounded(grad) @ rounded(weight.t()).t()) < 1e-5
    assert error(weight.grad, rounded(grad.t()) @ rounded(x.t()).t()) < 1e-5


@backends
def test_a_stored_weight_takes_33_bytes_for_32_values_also_after_a_load(backend, tmp_path):
    model, other = (fp8bridge.prepare(mlp(64, 96, seed=n), backend, mode="inference", recipe="mxfp8") for n in (0, 1))
    fp8bridge.save(model, tmp_path)
    fp8bridge.load(other, tmp_path)
    torch.save(model, pickled := io.BytesIO())
    x, floats = data(5, 64), mlp(64, 96)[0]
    for each in (model, other, torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        assert held_bytes(each[0].weight) == fp8bridge.report(each).layers[0].bytes == 64 * 96 * 33 // 32
        assert error(each[0](x), rounded(x) @ rounded(floats.weight).t() + floats.bias) < 1e-5


def test_only_a_checkpoint_of_format_1_has_other_names_for_the_recipe():
    for backend, name in (("te", "MXFP8BlockScaling"), ("modelopt", "custom")):
        layer = {"backend": backend, "recipe": name}
        assert [recipe_names({"format": each}, layer) for each in (1, 2)] == [{name, "mxfp8"}, {name}]


@pytest.fixture
def blackwell(monkeypatch):
    monkeypatch.setattr(devices, "capability", lambda device: 100)
    with strict_scaled_mm() as calls:
        yield calls


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 9)])
def test_scales_are_swizzled_as_torchao_does(shape):
    scale = torch.randint(255, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(swizzle.swizzled(scale), to_blocked(scale).flatten())
    assert torch.equal(swizzle.unswizzled(swizzle.swizzled(scale), *shape), scale)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_the_scaled_matmul_of_blackwell_gets_what_cuda_asks_for(blackwell, dtype):
    for rows, columns, inner in ((1, 1, 1), (21, 33, 19), (130, 256, 176), (128, 128, 128)):
        a, b = (reference.quantize(checks.uneven(size, inner, size) / 16, MX) for size in (rows, columns))
        bias = data(columns, dtype=dtype)
        got = scaled_mm.matmul(a, b, bias, dtype, True)
        assert got.is_contiguous() and error(got, reference.matmul(a, b, bias, torch.float32)) < ROUNDING[dtype]
    assert len(blackwell) == 4


@pytest.mark.parametrize(("backend", "mode"), [("native", "train"), ("native", "inference"), ("torchao", "inference")])
def test_layers_on_blackwell(backend, mode, request):
    model, x = mlp(64, 96, dtype=BF16), data(21, 64, dtype=BF16)
    want = forward_backward(fp8bridge.prepare(copy.deepcopy(model), mode=mode, recipe="mxfp8"), x)
    calls = request.getfixturevalue("blackwell")
    fp8bridge.kernels.plans.KNOWN.clear()
    got = forward_backward(fp8bridge.prepare(model, backend, mode=mode, recipe="mxfp8"), x)
    assert len(calls) == (3 if mode == "train" else 1)
    assert all(error(got[name], want[name]) < ROUNDING[BF16] for name in want)
    assert fp8bridge.report(model).layers[0].kernel.endswith("scaled_mm" if backend == "native" else "torchao")


@pytest.mark.parametrize("in_float", [False, True])
def test_torchaos_own_training_equals_our_stand_in(in_float):
    x, results = checks.uneven(45, 70, 0), []
    for preference in (KernelPreference.EMULATED, KernelPreference.AUTO):
        config = MXFP8TrainingOpConfig(kernel_preference=preference, wgrad_with_hp=in_float)
        model = fp8bridge.prepare(mlp(70, 40), "torchao", recipe=config)
        assert isinstance(model[0], MXFP8Linear)
        with mock.patch.object(model[0], "_on_torchao", wraps=model[0]._on_torchao) as on_torchao:
            results.append((forward_backward(model, x), fp8bridge.report(model).layers[0].kernel))
        assert on_torchao.called == (preference is KernelPreference.EMULATED)
    (theirs, emulated), (ours, fallback) = results
    assert all(error(ours[name], theirs[name]) < 1e-5 for name in theirs)
    assert emulated == "torchao (emulated)" and "as a fallback" in fallback and "sm100" in fallback


def test_another_rounding_or_format_is_refused():
    for mode, config, message in (
        ("train", MXFP8TrainingOpConfig(scale_calculation_mode=ScaleCalculationMode.FLOOR), "FLOOR. Use RCEIL"),
        ("inference", MXDynamicActivationMXWeightConfig(scaling_mode=ScaleCalculationMode.FLOOR), "Use RCEIL"),
        ("inference", MXDynamicActivationMXWeightConfig(16), "blocks of 32"),
    ):
        with pytest.raises(fp8bridge.Error, match=message):
            fp8bridge.prepare(mlp(32, 32), "torchao", mode=mode, recipe=config)


def by_torchao(**options):
    quantize_(model := mlp(64, 96, 32, dtype=BF16), MXDynamicActivationMXWeightConfig(**options))
    return model


def test_with_the_patches_torchaos_weights_keep_their_results_and_take_any_op():
    patches.disable(patches.REGISTRY)
    model, x = by_torchao(**EMULATED), data(5, 64, dtype=BF16)
    want, values = model(x), model[0].weight.dequantize()
    with pytest.raises(NotImplementedError, match="MXTensor dispatch"):
        model[0].weight.abs()
    fp8bridge.patch()
    weight = model[0].weight
    assert torch.equal(model(x), want) and error(by_torchao()(x), want) < ROUNDING[BF16]
    for op in (torch.abs, lambda w: w.t()[5:40, 3:], lambda w: torch.cat([w[:, 8:], w], 1), copy.deepcopy):
        got = op(weight)
        assert torch.equal(got.dequantize() if type(got) is MXTensor else got, op(values))
    weight.data[3:9] = 0
    values[3:9] = 0
    patches.disable(patches.REGISTRY)
    assert torch.equal(weight.dequantize(), values)


def test_an_alias_from_before_the_patches_still_shares_its_scales():
    patches.disable(patches.REGISTRY)
    model, other = by_torchao(), by_torchao()
    alias = model.state_dict()["0.weight"]
    fp8bridge.patch()
    other[0].weight.data.mul_(8)
    alias.copy_(other[0].weight)
    assert torch.equal(model[0].weight.dequantize(), other[0].weight.dequantize())


@pytest.mark.parametrize("by_prepare", [False, True])
def test_saved_weights_load_into_plain_torchaos(by_prepare):
    fp8bridge.patch()
    model = by_torchao()
    if by_prepare:
        model = fp8bridge.prepare(mlp(64, 96, 32, dtype=BF16), "torchao", mode="inference", recipe="mxfp8")
    want = model[0].weight.data.mul_(3).dequantize()
    torch.save(model.state_dict(), file := io.BytesIO())
    patches.disable(patches.REGISTRY)
    (plain := by_torchao()).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert torch.equal(plain[0].weight.dequantize(), want)


@backends
@pytest.mark.expects_warning("SGLang cannot load")
def test_exported_tensors_keep_their_values_in_a_weight_only_model_and_its_export(backend):
    source = fp8bridge.prepare(mlp(128, 128, dtype=BF16), mode="inference", recipe="mxfp8")
    model = fp8bridge.prepare(mlp(128, 128, seed=1, dtype=BF16), backend, mode="inference")
    model.load_state_dict(dict(fp8bridge.export_tensors(source)))
    assert torch.equal(model[0].weight.dequantize(), source[0].weight.dequantize())
    if backend == "torchao":  # its weight-only tensor has float scales
        with pytest.raises(fp8bridge.Error, match="only as MXFP8, which backend='native' keeps"):
            fp8bridge.export_tensors(model)
    else:
        again = dict(fp8bridge.export_tensors(model))
        assert torch.equal(again["0.weight_scale"], dict(fp8bridge.export_tensors(source))["0.weight_scale"])


def shards_in_a_script():
    from torch.distributed.fsdp import fully_shard

    fp8bridge.patch()
    model, x = by_torchao(), data(5, 64, dtype=BF16)
    want = model(x)
    fully_shard(model, mesh=mesh())
    with gathered_bytes() as sent:
        assert torch.equal(model(x), want)
    model.reshard()
    assert type(model[0].weight.to_local()) is MXTensor
    assert 2 * sum(sent) == (64 * 96 + 96 * 32) * 33 // 32 + 2 * (96 + 32)


def test_torchaos_own_weights_shard(two):
    two.run(shards_in_a_script)


def gathers_the_float_parameter():
    model, _ = both(mlp(64, 96, dtype=BF16), {"recipe": "mxfp8"})
    with gathered_bytes() as sent, AllReduces() as reduces:
        model(data(3, 64, dtype=BF16)).sum().backward()
    assert sent and all(size == 2 * (64 * 96 + 96) // 2 for size in sent) and reduces.count == 0


def test_in_training_fsdp_gathers_no_more_than_floats_and_exchanges_no_scales(two):
    two.run(gathers_the_float_parameter)


def on_both_dimensions(options, hidden):
    plan = {"0": "colwise", "2": "rowwise"}
    sharded, whole = both(mlp(40, hidden, 24), options, mesh(dp_shard=2, tp=2), plan)
    assert_same_step(sharded, whole, checks.uneven(37, 40, 0))


@backends
@modes
@pytest.mark.expects_warning("cut its blocks")
@pytest.mark.sweep
def test_shards_that_cut_a_block_keep_its_scale(four, backend, mode):
    for hidden in (128, 96, 50):
        four.run(on_both_dimensions, {"backend": backend, "mode": mode, "recipe": "mxfp8"}, hidden)


@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_torchaos_own_layer_is_adopted_with_its_settings():
    from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig
    from torchao.prototype.mx_formats.config import ScaleCalculationMode

    raw = torch.nn.Sequential(MXFP8Linear(64, 64, wgrad_with_hp=True))
    plain = fp8bridge.prepare(mlp(64, 64), "torchao", recipe=MXFP8TrainingOpConfig(wgrad_with_hp=True))
    raw.load_state_dict(plain.state_dict())
    assert fp8bridge.report(fp8bridge.prepare(raw)).layers == fp8bridge.report(plain).layers
    got, want = (forward_backward(each, data(32, 64)) for each in (raw, plain))
    assert all(torch.equal(got[name], want[name]) for name in want)
    with pytest.raises(fp8bridge.Error, match="RCEIL"):
        fp8bridge.prepare(torch.nn.Sequential(MXFP8Linear(64, 64, scale_calculation_mode=ScaleCalculationMode.FLOOR)))
