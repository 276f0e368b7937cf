"""The grouped matmuls, against a loop over the experts."""

import expert_checks as checks
import pytest
import torch
from support import data

from fp8bridge import Error
from fp8bridge.functional import grouped as products
from fp8bridge.kernels import devices, group_casts, grouped
from fp8bridge.kernels.scaling import FLOAT_DTYPES, PER_ROW, Cast
from fp8bridge.tensor.recipes import TRAINING


@pytest.mark.parametrize("seed", range(48))
def test_they_equal_a_linear_for_each_expert(seed):
    checks.stored_groups_match("cpu", seed, FLOAT_DTYPES)
    checks.training_groups_match("cpu", seed, FLOAT_DTYPES)


@pytest.mark.parametrize("seed", range(12))
def test_so_does_the_reference(seed, monkeypatch):
    monkeypatch.setattr(devices, "tier", lambda device: "reference")
    checks.stored_groups_match("cpu", seed, FLOAT_DTYPES)
    checks.training_groups_match("cpu", seed, FLOAT_DTYPES)


@pytest.mark.parametrize("recipe", TRAINING)
def test_a_nan_reaches_its_own_expert_alone(recipe):
    x, weight = data(6, 16), data(3, 16, 16).requires_grad_()
    x[2, 1] = torch.nan
    out = products.training(TRAINING[recipe], x, weight, torch.tensor([2, 4, 6]))
    out.backward(data(6, 16))
    assert out[2].isnan().all() and out[[0, 1, 4, 5]].isfinite().all()
    assert weight.grad.isfinite().flatten(1).all(1).tolist() == [True, False, True]


def test_wrong_offsets_and_sizes_are_refused():
    stack = group_casts.stack(data(2, 8, 16), Cast(PER_ROW))
    for ends, width, message in (
        ([3, 2], 16, "must rise"),
        ([-1, 2], 16, "must rise"),
        ([2, 5], 16, "at most 4 tokens"),
        ([4], 16, "sizes agree"),
        ([2, 4], 8, "sizes agree"),
    ):
        with pytest.raises(Error, match=message):
            grouped.matmul(data(4, width), stack, torch.tensor(ends), torch.float32)
