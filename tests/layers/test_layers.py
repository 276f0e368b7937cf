"""A prepared layer against the float one, for every backend, mode and recipe."""

import copy
import gc
import io

import pytest
import torch
from support import (
    DATA,
    EVERY,
    FP8_GRADIENT,
    FP8_OUTPUT,
    STORED,
    TRAINED,
    data,
    error,
    forward_backward,
    held_bytes,
    label,
    mlp,
)
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fp8bridge

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")

every = pytest.mark.parametrize("options", EVERY, ids=label)
stored = pytest.mark.parametrize("options", STORED, ids=label)
trained = pytest.mark.parametrize("options", TRAINED, ids=label)


def pair(options, *widths, dtype=torch.float32, device="cpu"):
    reference = mlp(*widths, dtype=dtype).to(device)
    return fp8bridge.prepare(copy.deepcopy(reference), **options), reference


def assert_near_float(got, want):
    for name, value in got.items():
        assert value.dtype == want[name].dtype
        assert error(value, want[name]) < (FP8_OUTPUT if name == "output" else FP8_GRADIENT), name
    assert error(got["output"], want["output"]) > 0.005, "this ran in float"


@every
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("leading", "widths"), [((2, 16), (128, 256, 128)), ((3, 7), (33, 200, 19))])
def test_outputs_and_gradients_are_near_float(options, dtype, leading, widths, device):
    model, reference = pair(options, *widths, dtype=dtype, device=device)
    x = data(*leading, widths[0], dtype=dtype, device=device)
    got = forward_backward(model, x)
    assert_near_float(got, forward_backward(reference, x))
    assert ("0.weight" in got) == (options["mode"] == "train")
    assert "0.bias" in got


@every
@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 128), (128,), (1, 128)])
def test_empty_batches_and_single_tokens(options, shape, device):
    model, reference = pair(options, 128, 128, dtype=torch.bfloat16, device=device)
    x = data(*shape, dtype=torch.bfloat16, device=device)
    got, want = forward_backward(model, x), forward_backward(reference, x)
    assert "0.bias" in got and ("0.weight" in got) == (options["mode"] == "train")
    assert all(error(got[name], want[name]) < FP8_GRADIENT for name in got)


@every
def test_a_width_of_one(options):
    model, reference = pair(options, 1, 40, 1)
    got, want = forward_backward(model, data(50, 1)), forward_backward(reference, data(50, 1))
    assert all(error(got[name], want[name]) < FP8_GRADIENT for name in got)


@every
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_zero_rows_layers_tokens_and_gradients(options, dtype, device):
    reference = mlp(128, 128, 128, dtype=dtype).to(device)
    with torch.no_grad():
        reference[0].weight[5] = 0
        reference[2].weight.zero_()
    model = fp8bridge.prepare(copy.deepcopy(reference), **options)
    x = data(16, 128, dtype=dtype, device=device)
    x[12:] = 0
    assert error(model[0](x), reference[0](x)) < FP8_OUTPUT
    assert torch.equal(model[0](x)[:, 5], reference[0].bias[5].expand(16))
    assert torch.equal(model[0](x * 0), reference[0](x * 0))
    got = forward_backward(model, x)
    assert torch.equal(got["output"], reference(x))
    assert not got["input"].any()


@every
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_activations_and_gradients_stay_so(options, value, device):
    model, _ = pair(options, 128, 128, dtype=torch.bfloat16, device=device)
    clean = data(16, 128, dtype=torch.bfloat16, device=device)
    spoiled = clean.clone()
    spoiled[3, 7] = value
    assert not model(spoiled)[3].isfinite().any()
    model(clean.requires_grad_()).backward(spoiled)
    assert not clean.grad[3].isfinite().any()
    if options["mode"] == "train":
        assert not model[0].weight.grad[7].isfinite().any()


@pytest.mark.parametrize("options", [o for o in EVERY if o["backend"] == "native"], ids=label)
@pytest.mark.parametrize("magnitude", [1e-20, 1e20])
def test_any_magnitude(options, magnitude):
    reference = nn.Linear(64, 48, bias=False)
    model, x = fp8bridge.prepare(copy.deepcopy(reference), **options), data(9, 64) * magnitude
    assert_near_float(forward_backward(model, x), forward_backward(reference, x))


@every
def test_autocast(options, device):
    model, reference = pair(options, 128, 128, 128, device=device)
    x = data(16, 128, device=device)

    def run(module):
        module.forward = torch.autocast(device, torch.bfloat16)(module.forward)
        return forward_backward(module, x)

    got = run(model)
    assert got["output"].dtype == torch.bfloat16
    assert_near_float(got, run(reference))


@every
def test_inference_mode_around_the_forward_or_around_prepare(options):
    model, reference = pair(options, 32, 48, 16)
    x = data(2, 5, 32)
    want = forward_backward(model, x)
    with torch.inference_mode():
        assert torch.equal(model(x), want["output"])
        assert error(x @ model[0].weight.T, x @ reference[0].weight.T) < FP8_OUTPUT
        fp8bridge.prepare(reference, **options)
    assert torch.equal(forward_backward(reference, x)["input"], want["input"])


@every
def test_to_another_dtype_or_device(options, device):
    model, reference = pair(options, 128, 128, 128)
    size = held_bytes(model[0].weight)
    x = data(16, 128, dtype=torch.bfloat16, device=device)
    for module in (model, reference):
        module.to(device, torch.bfloat16)
    assert (model[0].weight.dtype, model[0].weight.device.type) == (torch.bfloat16, device)
    assert held_bytes(model[0].weight) == (size if options["mode"] == "inference" else size // 2)
    assert_near_float(forward_backward(model, x), forward_backward(reference, x))
    assert model.to("meta")(x.to("meta")).shape == (16, 128)


@every
def test_copies_are_equal_and_independent(options):
    model, _ = pair(options, 32, 48, 16)
    x = data(5, 32)
    torch.save(model, file := io.BytesIO())
    want, copies = model(x), [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    with torch.no_grad():
        model[0].weight.zero_()
    assert not torch.equal(model(x), want)
    gc.collect()  # what the report has observed must outlast it
    for other in copies:
        assert torch.equal(other(x), want)
        assert fp8bridge.report(other) == fp8bridge.report(model)


@pytest.mark.parametrize("layout", [1, 2])
def test_models_that_earlier_releases_pickled_whole(layout):
    saved = torch.load(DATA / f"pickled_models_{layout}.pt", weights_only=False)
    for (backend, mode), (model, x, want) in saved.items():
        (layer,) = fp8bridge.report(fp8bridge.prepare(model)).layers
        assert (layer.backend, layer.mode, layer.recipe) == (backend, mode, "rowwise") and error(model(x), want) < 1e-6
    assert len(saved) == 4


@every
def test_state_dicts_travel_between_prepared_and_float_models(options):
    model, reference = pair(options, 130, 140, 16)
    x, file = data(5, 130), io.BytesIO()
    torch.save(model.state_dict(), file)
    for state in (torch.load(io.BytesIO(file.getvalue()), weights_only=True), reference.state_dict()):
        other = fp8bridge.prepare(mlp(130, 140, 16, seed=1), **options)
        other.load_state_dict(state)
        assert torch.equal(other(x), model(x))
    plain = mlp(130, 140, 16, seed=1)
    plain.load_state_dict(model.state_dict())
    assert error(plain(x), reference(x)) < FP8_OUTPUT


@every
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_gradient(options, reentrant):
    model, _ = pair(options, 32, 48, 16)
    want = forward_backward(model, data(5, 32))
    whole = model.forward
    model.forward = lambda x: checkpoint(whole, x, use_reentrant=reentrant)
    got = forward_backward(model, data(5, 32))
    assert all(torch.equal(got[name], want[name]) for name in want)


@stored
def test_a_stored_weight_is_one_byte_per_element_and_frozen(options):
    model, _ = pair(options, 256, 512)
    scales = 256 * 512 // 32 if options["recipe"] == "mxfp8" else 4 * 512
    assert 256 * 512 < held_bytes(model[0].weight) <= 256 * 512 + scales
    assert not model[0].weight.requires_grad
    model.requires_grad_()
    with pytest.raises(fp8bridge.Error, match="cannot be trained"):
        model(data(2, 256)).sum().backward()


@trained
def test_frozen_layers_pass_gradients_and_get_none(options):
    model, _ = pair(options, 32, 48, 16)
    want = forward_backward(model, data(5, 32))
    model[2].requires_grad_(False)
    got = forward_backward(model, data(5, 32))
    assert got.keys() == {"output", "input", "0.weight", "0.bias"}
    assert all(torch.equal(got[name], want[name]) for name in got)


@every
def test_a_wrong_input_is_refused(options):
    model, _ = pair(options, 30, 16)
    with pytest.raises(fp8bridge.Error, match="width 31"):
        model(data(4, 31))
    with pytest.raises(fp8bridge.Error, match="float64"):
        model(data(4, 30).double())


@stored
def test_a_model_moves_while_an_earlier_output_is_alive(options):
    model, _ = pair(options, 32, 48, 16)
    earlier = model(data(5, 32).requires_grad_())
    assert error(model.bfloat16()(data(5, 32).bfloat16()), earlier) < FP8_OUTPUT


@every
def test_second_derivatives_are_right_or_refused(options):
    def penalty_gradient(model):
        x = data(9, 32).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    model, reference = pair(options, 32, 48, 1)
    if options["mode"] == "train":
        with pytest.raises(fp8bridge.Error, match="no second derivative"):
            penalty_gradient(model)
    else:
        assert error(penalty_gradient(model), penalty_gradient(reference)) < FP8_GRADIENT
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        model(forward_ad.make_dual(data(9, 32), data(9, 32)))
