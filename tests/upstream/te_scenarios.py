"""Resuming a model of Transformer Engine's own layers, and the failure that each patch cures."""

import io
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import device
from scripts import cures
from support import FP8_GRADIENT, data, error, forward_backward, mlp
from torch import nn


def delayed():
    from transformer_engine.common.recipe import DelayedScaling

    return DelayedScaling(amax_history_len=8, amax_compute_algo="max")


def gradient(model):
    """So small that, without the history, it is rounded to nothing."""
    from fp8bridge.adapters.te import package

    model.zero_grad()
    with package.autocast(True, delayed(), None):
        out = model(data(16, 32, device=device()) * 0.002)
    (out.square().mean() * 1e-4).backward()
    return model[0].weight.grad


def trained_and_fresh(build):
    trained, fresh = build(0), build(1)
    for _ in range(3):
        gradient(trained)
    return trained, fresh


def own_layers(seed):
    import transformer_engine.pytorch as te

    model = nn.Sequential(te.Linear(32, 32))
    model.load_state_dict(mlp(32, 32, seed=seed).state_dict(), strict=False)
    return model


@cures("torch-dcp-delayed-scales", ranks="te_two")
def resuming_from_a_distributed_checkpoint():
    trained, fresh = trained_and_fresh(own_layers)
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(folders := [folder])
        dcp.save(trained.state_dict(), checkpoint_id=folders[0])
        try:
            dcp.load(state := fresh.state_dict(), checkpoint_id=folders[0])
        except dcp.CheckpointException as failure:  # which is no Exception
            raise RuntimeError(str(failure)) from None
    fresh.load_state_dict(state)
    assert (want := gradient(trained)).any() and error(gradient(fresh), want) < 1e-6


@cures("te-extra-state", ranks="te_two")
def resuming_from_a_state_dict():
    trained, fresh = trained_and_fresh(own_layers)
    torch.save(trained.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert (want := gradient(trained)).any() and error(gradient(fresh), want) < 1e-6


@cures("te-token-count", ranks="te_two")
def a_packed_batch():
    from transformer_engine.common.recipe import Float8CurrentScaling

    from fp8bridge.adapters.te import package

    with package.autocast(True, Float8CurrentScaling(), None):
        got = forward_backward(own_layers(0), data(1, 23, 32, device=device()))
    want = forward_backward(mlp(32, 32), data(1, 23, 32))
    assert all(error(got[name], each) < FP8_GRADIENT for name, each in want.items())


@cures("te-first-layer", "no gradient", ranks="te_two")
def a_probe_that_takes_no_part_in_the_loss():
    from fp8bridge.adapters.te import package

    probe, model, floats, x = own_layers(1), own_layers(0), mlp(32, 32), data(16, 32, device=device())
    for _ in range(3):
        model.zero_grad()
        with package.autocast(True, delayed(), None):
            probe(x)
            out = model(x)
        (out.square().mean() * 1e-4).backward()
    (floats(x.cpu()).square().mean() * 1e-4).backward()
    assert error(model[0].weight.grad, floats[0].weight.grad) < FP8_GRADIENT, "no gradient"
