"""Comparisons of a sharded model with one process. They run on every rank."""

import contextlib
import copy
import math
import re
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import device, mesh, values
from support import ROUNDING, error, forward_backward, llama, tokens
from torch.utils._python_dispatch import TorchDispatchMode

import fp8bridge

ONE_LAYER, WHOLE_MODEL = 1e-5, 1e-4
SUMS_GRADIENTS = torch.__version__ < "2.9"  # where FSDP2 should average them, on gloo, with or without FP8
NO_WORSE = 1.5  # split sums flip roundings, so under TP a model is held to its distance from float


def both(model, options, over=None, tp_plan="auto", **fsdp):
    model = model.to(device())
    sharded = fp8bridge.prepare(copy.deepcopy(model), mesh=over or mesh(), fsdp=fsdp, tp_plan=tp_plan, **options)
    return sharded, fp8bridge.prepare(model, **options)


def assert_same_step(sharded, whole, x, tolerance=ONE_LAYER):
    x = x.to(device())
    if x.is_cuda:  # with row scales, FP8 tensor cores round each rank's partial sum to bf16
        tolerance = max(tolerance, ROUNDING[torch.bfloat16])
    for _ in range(2):  # the second gather refills the first one's buffers
        got, want = forward_backward(sharded, x), forward_backward(whole, x)
        assert got.keys() == want.keys()
        errors = {name: error(values(got[name]), want[name]) for name in want}
        assert all(each <= tolerance for each in errors.values()), errors
    with torch.no_grad():
        assert error(sharded(x), want["output"]) <= tolerance


def assert_as_far_from_float(sharded, whole, floats):
    """A model that is much nearer than one process is has not run in FP8."""
    assert error(whole, floats) / 2 <= error(sharded, floats) <= NO_WORSE * error(whole, floats)


def replica(sizes):
    """This rank's index among the data-parallel replicas, and their number. TP ranks share their data."""
    over, index, count = mesh(**sizes), 0, 1
    for name in over.mesh_dim_names:
        if name != "tp":
            index, count = index * over[name].size() + over[name].get_local_rank(), count * over[name].size()
    return index, count


def llama_step(model, seeds):
    """The logits, with and without grad, and all gradients of the mean loss over one batch per seed."""
    batches = [tokens(2, 8, seed).to(device()) for seed in seeds]
    outputs = [model(batch, labels=batch, use_cache=False) for batch in batches]
    sum(output.loss for output in outputs).backward()  # dividing first would change the roundings
    named = getattr(model, "module", model).named_parameters()  # DDP adds a prefix
    found = {name: values(each.grad) / len(seeds) for name, each in named if each.grad is not None}
    with torch.no_grad():
        return [output.logits for output in outputs], [model(batch).logits for batch in batches], found


def assert_llama_matches(sharded, options, sizes, build=llama, clips=True):
    index, count = replica(sizes)

    def flat(result, mine):
        logits, plain, gradients = result
        return [logits[mine], plain[mine], torch.cat([each.flatten() for each in gradients.values()])], gradients

    got, got_gradients = flat(llama_step(sharded, [index]), 0)
    if hasattr(sharded, "set_requires_gradient_sync") and SUMS_GRADIENTS and device() == "cpu":
        shards = sizes.get("dp_shard", 1)
        got[2], got_gradients, clips = got[2] / shards, {n: each / shards for n, each in got_gradients.items()}, False
    whole = fp8bridge.prepare(build().to(device()), **options)
    want, want_gradients = flat(llama_step(whole, range(count)), index)
    assert got_gradients.keys() == want_gradients.keys()
    if device() == "cpu" and (sizes.get("tp", 1) == 1 or options.get("recipe") == "weight_only"):
        assert all(error(a, b) < WHOLE_MODEL for a, b in zip(got, want, strict=True))
        assert all(error(got_gradients[name], want_gradients[name]) < WHOLE_MODEL for name in want_gradients)
    else:
        exact = build().to(device())
        for name, parameter in exact.named_parameters():
            parameter.requires_grad_(name in want_gradients)
        for a, b, c in zip(got, want, flat(llama_step(exact, range(count)), index)[0], strict=True):
            assert_as_far_from_float(a, b, c)
    for module in sharded.modules():  # a forward without grad can leave weights gathered
        if hasattr(module, "reshard"):
            module.reshard()
    if not clips:
        return
    norm = values(torch.nn.utils.clip_grad_norm_(sharded.parameters(), math.inf, foreach=True))
    assert error(norm, got[2].double().norm()) < WHOLE_MODEL, (norm, got[2].norm())


def assert_each_parameter_trains(model, optimizer, step):
    trainable = [each for each in model.parameters() if each.requires_grad]
    held = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    assert trainable and sorted(map(id, held)) == sorted(map(id, trainable))
    before = [values(each.detach()).clone() for each in trainable]
    step()
    assert all(0 < error(values(each.detach()), old) < math.inf for each, old in zip(trainable, before, strict=True))


@contextlib.contextmanager
def warns_once(message):
    """On rank 0, and on no other."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    assert sum(bool(re.search(message, str(each.message))) for each in seen) == (dist.get_rank() == 0)


def refused(message, model, over, **options):
    def outline():
        return [(type(module), list(map(id, module.parameters())), sorted(vars(module))) for module in model.modules()]

    before = outline()
    with pytest.raises(fp8bridge.Error, match=message):
        fp8bridge.prepare(model, mesh=over, **options)
    assert before == outline()


@contextlib.contextmanager
def gathered_bytes():
    """What this rank sends in each of FSDP's all-gathers."""
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    gather, sent = getattr(dist, name), []

    def counting(output_tensor, input_tensor, **kwargs):
        sent.append(input_tensor.numel() * input_tensor.element_size())
        return gather(output_tensor, input_tensor, **kwargs)

    with mock.patch.object(dist, name, counting):
        yield sent


def gathered_as(model, x):
    """Returns "fp8" or "float", by the bytes that a forward sends for each element. The report must say the same."""

    def reshard():
        for module in model.modules():
            getattr(module, "reshard", lambda: None)()

    reshard()
    with gathered_bytes() as sent, torch.no_grad():
        model(x)
    reshard()
    per_element = sum(sent) * dist.get_world_size() / sum(each.numel() for each in model.parameters())
    (reported,) = {layer.gathered for layer in fp8bridge.report(model).layers}
    assert 1 <= per_element < 1.4 if reported == "fp8" else per_element >= 4, (reported, per_element)
    return reported


class AllReduces(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls is not torch.Tensor and issubclass(cls, torch.Tensor) for cls in types):
            return NotImplemented  # look inside tensor subclasses
        self.count += "allreduce" in str(func).replace("_", "")
        return func(*args, **kwargs or {})
