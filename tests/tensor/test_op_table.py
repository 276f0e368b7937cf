"""The op table, on the weights that `prepare` stores."""

import pytest
import torch
from op_checks import COLUMNS, OpChecks, float_layer
from support import DATA, STORED, data, error, label
from torch import nn

import fp8bridge


@pytest.fixture(params=STORED, ids=label)
def options(request):
    return request.param


@pytest.fixture
def weight(options):
    return lambda seed=0: fp8bridge.prepare(float_layer(seed), **options).weight


@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
class TestPrepared(OpChecks):
    pass


@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_a_weight_only_product_is_exact_after_any_cut(backend):
    stored = fp8bridge.prepare(float_layer(0), backend, mode="inference").weight
    for part in (stored, stored.t(), stored[3:200:2, 5:], torch.cat([stored[:, :77], stored], 1)):
        x = data(3, part.shape[1])
        assert error(nn.functional.linear(x, part), x @ part.dequantize().t()) < 1e-5


@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_scales_that_do_not_fit_the_codes_are_refused(weight):
    for spoil in (lambda scale: scale.bfloat16(), lambda scale: scale[:0]):
        damaged = weight()
        damaged.scale = spoil(damaged.scale)
        with pytest.raises(fp8bridge.Error, match="cannot have"):
            nn.functional.linear(data(2, COLUMNS), damaged)


@pytest.mark.parametrize("options", [each for each in STORED if each["recipe"] != "mxfp8"], ids=label)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_a_state_dict_saved_by_the_first_release_loads(options):
    layer = fp8bridge.prepare(nn.Linear(20, 6), **options)
    saved = torch.load(DATA / f"{options['backend']}_0.1.pt", weights_only=True)[label(options)]
    layer.load_state_dict(saved["state"])
    assert torch.equal(layer.weight.dequantize(), saved["values"])
