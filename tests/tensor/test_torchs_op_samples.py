"""torch's own samples for every op, with an FP8 first argument, against the same op on the dequantized values."""

import collections
import copy
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import fp8bridge
from fp8bridge.tensor.wrappers import as_floats, is_fp8

SAMPLES_PER_OP = 4
UNINITIALISED = ("empty", "resize")
WRITES_TO_ITS_INPUT = ("normal", "uniform", "cauchy", "exponential", "geometric", "log_normal", "randn_like")


def stored(values, backend):
    """Other shapes are views of a matrix."""
    layer = nn.Linear(1, 1)
    layer.weight.data = values.reshape(-1, (values.shape or [1])[-1]).clone()
    return fp8bridge.prepare(layer, backend, mode="inference").weight.data.view(values.shape)


def is_usable(sample):
    x = sample.input
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided and x.dtype == torch.float32
    return is_dense and 0 < x.numel() < 10**5 and bool(x.isfinite().all())


def run(op, first, sample):
    torch.manual_seed(0)
    args, kwargs = tree_map(copy.deepcopy, (sample.args, sample.kwargs))
    return op(first, *args, **kwargs)


def agree(got, want, rounded):
    got, want = tree_leaves(got), tree_leaves(want)
    for ours, theirs in zip(got, want, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs)
        elif rounded and is_fp8(getattr(ours, "_fp8bridge_base", ours)):
            assert (as_floats(ours) - theirs).abs().max() <= 0.07 * theirs.abs().max()
        else:
            torch.testing.assert_close(as_floats(ours), theirs, equal_nan=True, rtol=1e-4, atol=1e-4)


def verdict(op, backend):
    torch.manual_seed(0)
    samples = op.sample_inputs_func(op, "cpu", torch.float32, False)
    usable = list(filter(is_usable, list(itertools.islice(samples, 30))))
    found = None
    for sample in sorted(usable, key=lambda each: each.input.dim() != 2)[:SAMPLES_PER_OP]:
        weight = stored(sample.input, backend)
        twin = as_floats(weight)
        try:
            want = run(op, twin.clone(), sample)
        except Exception:  # rounding has made the sample invalid: no longer positive definite, say
            continue
        try:
            got = run(op, weight, sample)
        except fp8bridge.Error:
            return "refused"
        except Exception as error:
            return f"raw error: {error!r}"
        try:
            if any(word in op.name for word in UNINITIALISED):
                assert got.shape == want.shape
            else:
                agree(got, want, rounded=op.name in WRITES_TO_ITS_INPUT or bool(sample.kwargs.get("inplace")))
        except AssertionError as error:
            return f"wrong: {error}"
        found = "works"
    return found


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_none_is_wrong_and_nearly_all_work(backend):
    from torch.testing._internal.common_methods_invocations import op_db

    verdicts = collections.defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in (op for op in op_db if torch.float32 in op.supported_dtypes("cpu")):
            verdicts[verdict(op, backend)].append(f"{op.name}.{op.variant_test_name}".rstrip("."))
    verdicts.pop(None)
    works, refused = verdicts.pop("works"), verdicts.pop("refused", [])
    print(f"{len(works)} of {len(works) + len(refused)} work. Refused: {', '.join(refused)}")
    assert not verdicts, "\n".join(f"{names}: {text[:300]}" for text, names in verdicts.items())
    assert len(works) > 400 and len(works) >= 0.95 * (len(works) + len(refused))
