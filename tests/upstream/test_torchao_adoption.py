"""Each FP8 config that torchao has, applied by its own `quantize_`. Its own casts give the right values."""

import functools
import re
from pathlib import Path

import pytest
import torch
from adoption_checks import assert_keeps_its_values, assert_two_ranks_equal_one, needs_pinned
from expert_checks import EXPERTS, moe
from library_lists import ADOPTED, EXCUSED
from published_files import E4M3
from support import data, error, mlp, tokens
from torch import nn
from wrapped_checks import WAYS, trains_alike

import fp8bridge
from fp8bridge import patches

pytestmark = [needs_pinned("torchao"), pytest.mark.expects_warning("The same recipe runs on fp8bridge's")]
X = data(64, 128)
STATIC_SCALE = 0.005
NAMES = list(ADOPTED["torchao"])
BLOCKWISE = {"backend": "torchao", "mode": "train", "recipe": "blockwise"}


def config_for(name):
    from torchao import float8, quantization
    from torchao.prototype.blockwise_fp8_training.linear import Float8BlockwiseLinearConfig
    from torchao.prototype.moe_training import config as for_experts
    from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
    from torchao.prototype.qat import MXFakeQuantizeConfig
    from torchao.prototype.quantization.quant_api import Float8StaticActivationFloat8WeightConfig as Static
    from torchao.quantization.qat import Float8FakeQuantizeConfig, QATConfig

    quiet = {"set_inductor_config": False}
    by_rows = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow(), **quiet)
    by_tensor, by_groups = Float8FakeQuantizeConfig(granularity=quantization.PerTensor()), MXFakeQuantizeConfig(E4M3)
    return {
        "Float8LinearConfig": float8.Float8LinearConfig.from_recipe_name("rowwise"),
        "Float8TrainingOpConfig": for_experts.Float8TrainingOpConfig(),
        "MXFP8TrainingOpConfig": for_experts.MXFP8TrainingOpConfig(),
        "Float8BlockwiseLinearConfig": Float8BlockwiseLinearConfig(),
        "QATConfig": QATConfig(by_rows, step="prepare"),
        "Float8FakeQuantizeConfig": QATConfig(activation_config=by_tensor, weight_config=by_tensor, step="prepare"),
        "MXFakeQuantizeConfig": QATConfig(activation_config=by_groups, weight_config=by_groups, step="prepare"),
        "Float8WeightOnlyConfig": quantization.Float8WeightOnlyConfig(**quiet),
        "Float8DynamicActivationFloat8WeightConfig": by_rows,
        "Float8StaticActivationFloat8WeightConfig": Static(act_quant_scale=torch.tensor([[STATIC_SCALE]]), **quiet),
        "MXDynamicActivationMXWeightConfig": MXDynamicActivationMXWeightConfig(),
    }[name]


def dtype_for(name):
    return torch.bfloat16 if "DynamicActivation" in name else torch.float32  # those take no other


def floats(name, seed=0):
    return mlp(128, 256, 128, seed=seed, dtype=dtype_for(name))


def build(name, seed, device="cpu"):
    from torchao.float8 import convert_to_float8_training
    from torchao.quantization import quantize_

    fp8bridge.patch()
    model = floats(name, seed).to(device)
    if name == "Float8LinearConfig":
        return convert_to_float8_training(model, config=config_for(name))
    quantize_(model, config_for(name))
    return model


def rounded(name, matrix, is_weight):
    """Returns an operand as torchao's own reference code rounds it."""
    from torchao.float8 import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.prototype.blockwise_fp8_training import kernels
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode
    from torchao.quantization import Float8Tensor, PerRow, PerTensor

    recipe = ADOPTED["torchao"][name]
    if recipe == "mxfp8":
        return MXTensor.to_mx(matrix, E4M3, 32, ScaleCalculationMode.RCEIL).dequantize(torch.float32)
    if recipe == "blockwise":
        cast = kernels.torch_blockwise_scale_weight_quant if is_weight else kernels.torch_blockwise_scale_act_quant_lhs
        codes, scale = cast(matrix)
        return codes.float() * scale.repeat_interleave(128 if is_weight else 1, 0).repeat_interleave(128, 1)
    if name in ("Float8LinearConfig", "Float8TrainingOpConfig"):
        by_rows = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
        return hp_tensor_to_float8_dynamic(
            matrix, E4M3, None, round_scales_to_power_of_2=True, **by_rows
        ).to_original_precision()
    if not is_weight and recipe == "weight_only":
        return matrix.float()
    if not is_weight and "Static" in name:
        return (matrix / STATIC_SCALE).clamp(-448, 448).to(E4M3).float() * STATIC_SCALE
    granularity = PerTensor() if recipe == "tensorwise" else PerRow()
    return Float8Tensor.from_hp(matrix, granularity=granularity).dequantize(torch.float32)


@pytest.fixture(autouse=True)
def patches_as_before():
    before = {name for name, each in patches.REGISTRY.items() if patches.ledger.is_on(each)}
    yield
    patches.disable([name for name in patches.REGISTRY if name not in before])


def test_every_fp8_config_is_adopted_or_excused():
    import torchao

    sources = (path.read_text(encoding="utf-8") for path in Path(torchao.__file__).parent.rglob("*.py"))
    pattern = re.compile(r"^class (\w*(?:Float8|F[Pp]8|MX|QAT)\w*Config)\b", re.MULTILINE)
    assert {name for text in sources for name in pattern.findall(text)} == {*NAMES, *EXCUSED["torchao"]}


@pytest.mark.parametrize("name", NAMES)
def test_it_keeps_torchaos_values(name):
    x, plain, recipe = X.to(dtype_for(name)), floats(name)[0].requires_grad_(False), ADOPTED["torchao"][name]
    weight, tolerance = rounded(name, plain.weight.data, True), 1e-5 if x.dtype == torch.float32 else 5e-3
    want = rounded(name, x, False) @ weight.t() + plain.bias
    mode = "inference" if "Activation" in name or "WeightOnly" in name else "train"
    for model in (
        fp8bridge.prepare(build(name, 0)),
        fp8bridge.prepare(floats(name), mode=mode, recipe=config_for(name)),
    ):
        fp8bridge.prepare(model, mode=mode, recipe=config_for(name) if "Static" in name else None)
        assert error(model[0](x), want) < tolerance
        assert {(layer.mode, layer.recipe) for layer in fp8bridge.report(model).layers} == {(mode, recipe)}
    stored = assert_keeps_its_values(functools.partial(build, name), lambda model: model(x), "0.weight", weight, recipe)
    assert type(stored[0]) is nn.Linear and not list(stored[0].children())


def on_two_ranks(name):
    is_stored = "Activation" in name or "WeightOnly" in name

    def make(seed):
        return fp8bridge.prepare(build(name, seed)) if "Static" in name else build(name, seed)  # FSDP cannot take that

    assert_two_ranks_equal_one(make, X.to(dtype_for(name)), tolerance=2e-2 if is_stored else 1e-2)


@pytest.mark.parametrize("name", NAMES)
def test_two_ranks_equal_one_process(two, name):
    two.run(on_two_ranks, name)


@pytest.mark.parametrize("name", ["QATConfig", "Float8FakeQuantizeConfig", "MXFakeQuantizeConfig"])
def test_qat_runs_as_before_and_is_stored_in_the_recipe_that_it_trained_for(name):
    want = build(name, 0)(X)
    assert error(fp8bridge.prepare(build(name, 0))(X), want) < 1e-5
    model = fp8bridge.prepare(build(name, 0), mode="inference")
    assert {layer.recipe for layer in fp8bridge.report(model).layers} == {ADOPTED["torchao"][name]}
    assert error(model(X), want) < 0.01


def test_qat_follows_its_switches_and_has_no_neighbouring_recipe():
    from torchao.quantization import PerRow, PerTensor, quantize_
    from torchao.quantization.qat import Float8FakeQuantizeConfig, QATConfig

    casts = {"activation_config": PerTensor(), "weight_config": PerRow()}
    config = QATConfig(
        **{key: Float8FakeQuantizeConfig(granularity=each) for key, each in casts.items()}, step="prepare"
    )
    quantize_(model := mlp(128, 64), config)
    fp8bridge.prepare(model)
    model[0].activation_fake_quantizer.enabled = model[0].weight_fake_quantizer.enabled = False
    assert error(model(X), mlp(128, 64)(X)) < 1e-6
    with pytest.raises(fp8bridge.Error, match="no stored recipe has"):
        fp8bridge.prepare(model, mode="inference")


@pytest.mark.parametrize("name", ["Float8TrainingOpConfig", "MXFP8TrainingOpConfig"])
@pytest.mark.expects_warning("of the weights are in FP8")
def test_experts_train_in_the_recipe_of_their_config(name):
    from torchao.quantization import quantize_

    quantize_(model := moe(), config_for(name), lambda _, path: path.endswith("experts"))
    parameters = list(model.parameters())
    assert fp8bridge.report(model).converted == fp8bridge.report(fp8bridge.prepare(model)).converted == [EXPERTS]
    twin = fp8bridge.prepare(moe(), recipe=ADOPTED["torchao"][name], skip="*.self_attn")
    assert error(model(tokens(2, 8)).logits, twin(tokens(2, 8)).logits) < 1e-5
    assert all(a is b and type(b) is nn.Parameter for a, b in zip(parameters, model.parameters(), strict=True))


def test_a_stack_that_no_kind_claims_is_left_to_torchao():
    from torchao.quantization import quantize_

    (model := mlp(128, 128)).stack = nn.Parameter(data(2, 16, 16))
    quantize_(model, config_for("Float8TrainingOpConfig"), lambda module, _: module is model)
    assert "rounded to FP8 by torchao's config" in fp8bridge.report(fp8bridge.prepare(model)).skipped[""]
    assert type(model.stack) is not nn.Parameter and type(model[0].weight) is nn.Parameter


@pytest.mark.expects_warning("changes between float and FP8")
def test_its_own_layer_follows_a_checkpoint_into_float(tmp_path):
    fp8bridge.save(
        saved := fp8bridge.prepare(floats("Float8LinearConfig"), "torchao", recipe="rowwise", skip="2"), tmp_path
    )
    fp8bridge.load(model := fp8bridge.prepare(build("Float8LinearConfig", 1)), tmp_path)
    assert fp8bridge.report(model).converted == ["0"] and torch.equal(model(X), saved(X))


@pytest.mark.expects_warning("of the weights are in FP8")
def test_a_part_that_is_not_fp8_is_left_reported_and_not_exported(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    model = mlp(128, 64, 64, 64)
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False), lambda _, path: path == "0")
    in_int4 = QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int4, group_size=32), step="prepare")
    quantize_(model, in_int4, lambda _, path: path == "2")
    want, report = model[:3](X), fp8bridge.report(fp8bridge.prepare(model, mode="inference"))
    assert report.converted == ["4"] and "Int8Tensor" in report.skipped["0"] and "not FP8" in report.skipped["2"]
    assert torch.equal(model[:3](X), want)
    for part, cause in ((model, "0.weight is quantized to Int8Tensor"), (model[2:], "IntxFakeQuantizeConfig")):
        with pytest.raises(fp8bridge.Error, match=cause):
            fp8bridge.export(part, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(("MXFP8", "MXDynamic"))])
def test_torchaos_own_kernels_give_what_the_adopted_model_gives(name):
    x, own, adopted = X.repeat(2, 1).bfloat16().cuda(), *(build(name, 0, "cuda").bfloat16() for _ in range(2))
    assert error(fp8bridge.prepare(adopted)[0](x), own[0](x)) < 1e-2


@pytest.mark.covers(*WAYS, options=BLOCKWISE)
def test_blockwise_by_name_trains_alike_on_every_wrapper(four):
    four.run(trains_alike, BLOCKWISE)
