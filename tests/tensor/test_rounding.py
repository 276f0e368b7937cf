"""The rule for rounding a weight: nearest for floats, old codes for untuned FP8, and on average exact for an update."""

import itertools

import pytest
import torch
from support import data
from tuning import kept

from fp8bridge import kernels
from fp8bridge.kernels.scaling import E5M2, PER_ROW, PER_TILE, POWER_OF_TWO, QUOTIENT, Cast
from fp8bridge.tensor import rounding
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE

CASTS = {name: recipe.weight for name, recipe in STORAGE.items() if name != "rowwise"}
CASTS |= {"torchao": Cast(PER_ROW, rule=QUOTIENT, least_amax=0.0), "e5m2": Cast(PER_ROW, E5M2)}
casts = pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def floats(matrix):
    return kernels.dequantize(matrix, torch.float32)


def on_grid(cast, shape=(520, 400)):
    return floats(kernels.quantize(data(*shape) * 0.05, cast))


def is_identical(got, want):
    return got.codes.view(torch.uint8).equal(want.codes.view(torch.uint8)) and got.scale.equal(want.scale)


@casts
def test_floats_get_the_nearest_codes(cast):
    for seed in range(60):
        shape = [(4, 8), (16, 16), (64, 64), (300, 7), (2, 5000), (257, 576)][seed % 6]
        values = data(*shape, seed=seed)
        kinds = (values, values.erf(), values**3, values * (values.abs() > 0.7), values * data(shape[0], 1).exp())
        values = (kinds[seed % 5] * 0.05).to(DTYPES[seed // 20])
        assert is_identical(rounding.quantize(values, cast), kernels.quantize(values, cast)), seed


@casts
@pytest.mark.parametrize("held", DTYPES, ids=str)
def test_untuned_values_get_their_codes_back(cast, held):
    first = kernels.quantize(data(520, 400) * 0.05, cast)
    for values in (floats(first).to(held), floats(first).to(held).float()):
        again = rounding.quantize(values, cast)
        assert is_identical(again, kernels.quantize(values, cast))
        # An MX block whose largest code is 224 gets half the scale, and the same values.
        assert floats(again).equal(floats(first)) if cast == CASTS["mxfp8"] else again.codes.equal(first.codes)


@casts
@pytest.mark.parametrize("source", ["tensorwise", "blockwise", "mxfp8"])
def test_untuned_values_of_another_recipe_get_the_nearest_codes(cast, source):
    for values in (on_grid(CASTS[source]), on_grid(CASTS[source]).bfloat16()):
        assert is_identical(rounding.quantize(values, cast), kernels.quantize(values, cast))


@casts
@pytest.mark.parametrize("source", ["weight_only", "tensorwise", "blockwise", "mxfp8"])
def test_an_update_keeps_its_size_from_any_recipe_to_any_other(cast, source):
    before, update = on_grid(CASTS[source], (1024, 1024)), data(1024, 1024, seed=1) * 1e-4
    assert kept(before, floats(rounding.quantize(before + update, cast)), update) == pytest.approx(1, abs=0.15)


@casts
@pytest.mark.parametrize("held", DTYPES, ids=str)
def test_integers_get_the_nearest_codes(cast, held):
    for largest, group in itertools.product((1, 3, 7, 15, 31, 127), (32, 128, 512, 512 * 256)):
        groups = data(256, 512).view(-1, group) * 0.05
        step = groups.abs().amax(1, keepdim=True) / largest
        values = ((groups / step).round() * step).view(256, 512).to(held)
        assert is_identical(rounding.quantize(values, cast), kernels.quantize(values, cast)), (largest, group)


@pytest.mark.parametrize("part", [slice(32), slice(-32, None)], ids=["first", "last"])
@pytest.mark.parametrize("dim", [0, 1])
def test_no_part_of_a_matrix_speaks_for_all_of_it(part, dim):
    cast, update = CASTS["tensorwise"], data(520, 400, seed=1) * 3e-4
    before, where = on_grid(cast), (slice(None),) * dim + (part,)
    before[where], update[where] = data(*before[where].shape, seed=2) * 0.02, 0
    assert kept(before, floats(rounding.quantize(before + update, cast)), update) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("shape", [(520, 1), (1, 400)], ids=["rows", "columns"])
def test_an_update_that_multiplies_is_kept(shape):
    before = on_grid(cast := CASTS["blockwise"])
    update = before * data(*shape, seed=1) * 0.01
    assert kept(before, floats(rounding.quantize(before + update, cast)), update) == pytest.approx(1, abs=0.08)


@casts
@pytest.mark.parametrize("size", [0.003, 0.01, 0.02, 0.04, 0.08, 0.3])
def test_an_update_of_any_size_is_kept(cast, size):
    before, update = on_grid(cast), data(520, 400, seed=1) * 0.05 * size
    state = torch.get_rng_state()
    after = rounding.quantize(before + update, cast)
    assert kept(before, floats(after), update) == pytest.approx(1, abs=0.08)
    assert is_identical(after, rounding.quantize(before + update, cast)) and torch.get_rng_state().equal(state)


@pytest.mark.parametrize("growth", [-0.03, -0.015, 0.01, 0.022, 0.04])
def test_an_update_is_kept_where_it_moves_the_scale(growth):
    cast = CASTS["tensorwise"]
    before = on_grid(cast)
    update = (data(520, 400, seed=1) * 5e-4).where(before.abs() < before.abs().max(), before * growth)
    assert kept(before, floats(rounding.quantize(before + update, cast)), update) == pytest.approx(1, abs=0.08)


def test_rows_that_were_not_updated_keep_their_codes():
    cast = CASTS["weight_only"]
    values = on_grid(cast).bfloat16()
    want = kernels.quantize(values, cast).codes
    values[::2] += (data(260, 400, seed=1) * 5e-4).bfloat16()
    got = rounding.quantize(values, cast).codes
    assert got[1::2].equal(want[1::2]) and (got[::2].float() != want[::2].float()).float().mean() > 0.05


def test_the_models_dtype_does_not_erase_an_update():
    cast, update = CASTS["weight_only"], data(1500, 400, seed=1) * 5e-5
    before = on_grid(cast, (1500, 400))
    after = rounding.quantize(before + update, cast, torch.bfloat16)
    assert kept(before, floats(after), update) == pytest.approx(1, abs=0.08)
    release = data(64, 64)
    assert is_identical(rounding.quantize(release, cast, torch.bfloat16), kernels.quantize(release.bfloat16(), cast))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_small_writes_add_up(dtype):
    weight = Fp8Tensor(kernels.quantize(data(256, 256), CASTS["weight_only"]), dtype=dtype)
    before, step = weight.float().dequantize(), (data(256, 256, seed=1) * 1e-3).to(dtype)
    for _ in range(30):
        weight += step
    assert kept(before, weight.float().dequantize(), 30 * step.float()) == pytest.approx(1, abs=0.05)


@casts
def test_fp8_values_that_are_written_over_others_get_their_codes_back(cast):
    first = kernels.quantize(data(256, 256), cast)
    for source in (data(256, 256, seed=1), data(256, 256) * 1.02, floats(first) + data(256, 256, seed=1) * 0.01):
        values = floats(rounding.quantize(source, cast))
        assert torch.allclose(floats(rounding.quantize(values, cast, old=first)), values, rtol=1e-6, atol=0)


def test_a_write_keeps_scales_that_the_cast_would_not_choose():
    old = kernels.quantize(data(512, 512), Cast(PER_TILE, rule=POWER_OF_TWO))  # as a file with e8m0 scales has them
    weight = Fp8Tensor(old._replace(codes=old.codes.clone(), scale=old.scale.clone()), STORAGE["blockwise"])
    weight += (update := data(512, 512, seed=1) * 0.003)
    assert (weight.scale == old.scale).float().mean() > 0.8
    assert (weight.codes.float() != old.codes.float()).float().mean() < 0.2
    assert kept(floats(old), weight.dequantize(), update) == pytest.approx(1, abs=0.08)


@casts
def test_nan_reaches_the_scale(cast):
    values = on_grid(cast) + data(520, 400, seed=1) * 1e-4
    values[3, 3] = torch.nan
    assert not floats(rounding.quantize(values, cast))[3, 3].isfinite()
