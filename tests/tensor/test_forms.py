"""What an FP8 tensor can hold beyond a linear layer's named recipes, and the kernel that goes with it."""

import copy
import io
from unittest import mock

import aliasing
import pytest
import torch
from kernel_checks import uneven
from support import STORED, data, error, label, mlp
from torch import nn

import fp8bridge
from fp8bridge import kernels
from fp8bridge.kernels import choice, observed, protocol
from fp8bridge.kernels.scaling import (
    E4M3,
    E5M2,
    E8M0,
    FLOAT_DTYPES,
    MX,
    PER_ROW,
    PER_TENSOR,
    PER_TILE,
    POWER_OF_TWO,
    QUOTIENT,
    Cast,
    Scaled,
    has_nan_codes,
    scales_as,
    with_float_scales,
)
from fp8bridge.tensor import blocks
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import StorageRecipe
from fp8bridge.tensor.wrappers import is_fp8, unpack


def stored(values, cast, **recipe):
    return Fp8Tensor(kernels.quantize(values, cast), StorageRecipe(cast, **{"activation": None} | recipe))


@pytest.mark.parametrize("block", [PER_TENSOR, PER_ROW, PER_TILE], ids=str)
def test_a_batch_of_matrices_in_which_no_block_spans_two(block):
    experts = [stored(uneven(200, 136, seed) * 100.0**seed, Cast(block)) for seed in range(3)]
    batch, x = torch.cat([each.unsqueeze(0) for each in experts]), data(4, 136)
    assert is_fp8(batch) and batch.shape == (3, 200, 136) and is_fp8(batch[1:])
    for got, want in zip(batch, experts, strict=True):
        assert is_fp8(got) and error(nn.functional.linear(x, got), nn.functional.linear(x, want)) < 1e-6
    batch[1].mul_(1e6)
    assert torch.equal(batch[0], experts[0]) and torch.equal(batch[2], experts[2])
    assert error(batch[1].dequantize(), experts[1].dequantize() * 1e6) < 0.05
    for seed in range(4):
        aliasing.run_program(torch.cat([experts[0][None]] * 2), seed)


def test_every_e8m0_scale():
    scale = torch.arange(256, dtype=E8M0)[:, None]
    floats = with_float_scales(Scaled(torch.empty(256, 1), scale, PER_ROW)).scale
    assert floats[:255, 0].tolist() == [2.0 ** (byte - 127) for byte in range(255)] and floats[255].isnan()
    assert torch.equal(scales_as(floats, E8M0), scale)


@pytest.mark.parametrize("cast", [MX, Cast(PER_ROW)], ids=["e8m0", "fp32"])
def test_blank_rows_have_scales_of_one(cast):
    weight = stored(uneven(4, 64, 0), cast)
    matrix = unpack(weight)
    for blank in (unpack(torch.empty_like(weight)), blocks.zeros(matrix, 4, 64), blocks.pad_rows(matrix, 8)):
        assert scales_as(blank.scale[-4:], torch.float32).unique().tolist() == [1.0]


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_nan_code_is_found_and_no_other(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert [has_nan_codes(each) for each in codes.split(1)] == codes.float().isnan().tolist()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_the_scale_of_a_row_of_zeros_can_be_divided_by_in_the_weights_dtype(dtype):
    """torchao divides in that dtype, where a smaller scale would be zero and the codes NaN."""
    zeros = torch.zeros(2, 32, dtype=dtype)
    scale = kernels.quantize(zeros, Cast(PER_ROW, rule=QUOTIENT)).scale
    assert torch.equal(zeros / scale.to(dtype), zeros)


def test_e8m0_scales_stay_bytes_and_give_the_values_of_float_ones(tmp_path):
    want = stored(uneven(136, 160, 0), Cast((1, 32), rule=POWER_OF_TWO))
    got, x = Fp8Tensor(unpack(want.clone())._replace(scale=scales_as(want.scale, E8M0)), want.recipe), data(3, 160)
    assert torch.equal(got, want) and torch.equal(nn.functional.linear(x, got), nn.functional.linear(x, want))
    for seed in range(4):
        aliasing.run_program(got.clone(), seed)
    for each in (got, want):
        each[3:9].mul_(77)
    assert got.scale.dtype == torch.cat([got, got[:, :160]]).scale.dtype == E8M0 and torch.equal(got, want)
    layers = [nn.Linear(160, 136) for _ in range(2)]
    for layer, weight in zip(layers, (got, torch.empty_like(got)), strict=True):
        layer.weight = nn.Parameter(weight, requires_grad=False)
    fp8bridge.save(layers[0], tmp_path)
    fp8bridge.load(layers[1], tmp_path)
    assert torch.equal(layers[1].weight, got)


def test_a_recipe_with_a_fixed_input_scale():
    weight = stored(data(24, 32), Cast(PER_ROW), activation=Cast(PER_TENSOR), input_scale=2.0**-8)
    torch.save(weight, file := io.BytesIO())
    x = data(5, 32)
    rounded = (x * 256).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 256
    assert (x.abs() > 448 / 256).any()
    for each in (weight, torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
        assert error(nn.functional.linear(x, each), rounded @ weight.dequantize().t()) < 1e-6
    x[2, 3] = float("nan")
    assert nn.functional.linear(x, weight)[2].isnan().all()


def test_a_weight_is_checked_when_it_is_made_or_loaded():
    matrix = kernels.quantize(data(8, 8), Cast(PER_ROW))
    with pytest.raises(fp8bridge.Error, match=r"cannot have torch\.float32 scales of shape \(7, 1\)"):
        Fp8Tensor(matrix._replace(scale=matrix.scale[1:]))
    with pytest.raises(fp8bridge.Error, match=r"cannot make a tensor of \(3, 3\)"):
        Fp8Tensor(matrix, shape=(3, 3))
    (damaged := Fp8Tensor(matrix)).block = (2, 0)
    torch.save(damaged, file := io.BytesIO())
    with pytest.raises(fp8bridge.Error, match="cannot have"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("options", STORED, ids=label)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_a_kernel_is_chosen_once_and_again_after_a_move(options):
    model, x = fp8bridge.prepare(mlp(32, 16), **options), data(3, 32)
    with mock.patch.object(choice, "direct_plan", wraps=choice.direct_plan) as choose:
        for _ in range(3):
            model(x)
        model[0].weight.data.mul_(2)
        doubled = model(x)
        assert choose.call_count == 1
        assert fp8bridge.report(model).layers[0].kernel.startswith(observed.kernel_of(unpack(model[0].weight).codes))
        other = copy.deepcopy(model)
        assert observed.kernel_of(unpack(other[0].weight).codes) is None and torch.equal(other(x), doubled)
        model.to("meta")(x.to("meta"))
    assert observed.kernel_of(unpack(model[0].weight).codes) == "reference"


@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_a_layer_that_views_and_transposes_its_weight_runs_and_is_reported(backend):
    class Grouped(nn.Linear):  # as in DeepSeek-V4
        def forward(self, x):
            return torch.bmm(x, self.weight.view(4, -1, 32).transpose(1, 2))

    model, x = fp8bridge.prepare(Grouped(32, 64), backend, mode="inference"), data(4, 5, 32)
    want = torch.bmm(x, model.weight.dequantize().view(4, -1, 32).transpose(1, 2))
    got, kernel = model(x), fp8bridge.report(model).layers[0].kernel
    if backend == "native":  # that view is a stack, which the grouped kernel takes
        assert error(got, want) < 1e-6 and kernel != protocol.DEQUANTIZING
    else:
        assert torch.equal(got, want) and kernel == protocol.DEQUANTIZING
    torch.compiler.reset()
    assert error(torch.compile(model, backend="aot_eager", fullgraph=True)(x), want) < 1e-6


@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_a_weight_that_is_a_slice_or_a_transpose_compiles(backend):
    whole, x = fp8bridge.prepare(mlp(48, 48), backend, mode="inference")[0].weight, data(3, 48)
    views = (whole[16:], whole.t(), whole.view(2, 24, 48).transpose(0, 1)[5])
    for weight in (*views, *(nn.Parameter(each, requires_grad=False) for each in views)):
        torch.compiler.reset()
        compiled = torch.compile(lambda x, w: nn.functional.linear(x, w), backend="aot_eager", fullgraph=True)
        assert error(compiled(x, weight), x @ weight.dequantize().t()) < 1e-6
