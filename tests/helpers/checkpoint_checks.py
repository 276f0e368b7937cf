"""Saving a run on a 2x2 mesh, and resuming it elsewhere. These run on every rank."""

from pathlib import Path

import torch
import torch.distributed as dist
from ranks import mesh, values
from sharded_checks import replica
from support import data, error, shallow_llama, tokens

import fp8bridge
from fp8bridge import adapters

SAVED_ON = {"dp_shard": 2, "tp": 2}


def snapshot(model, optimizer=None):
    found = {name: values(each).clone() for name, each in model.state_dict().items()}
    for name, module in model.named_modules():
        if (scheme := adapters.existing_scheme(module)) is not None:
            found |= {
                name + key: each.clone() for key, each in adapters.load(scheme.backend).hidden_state(module).items()
            }
    for name, parameter in model.named_parameters() if optimizer else ():
        found |= {f"{name}/{key}": values(each).clone() for key, each in optimizer.state.get(parameter, {}).items()}
    return found


def assert_identical(got, want):
    assert got.keys() == want.keys(), got.keys() ^ want.keys()
    assert not [name for name in want if not torch.equal(got[name], want[name])]


def stepped(model):
    """An MLP and its AdamW, after one step."""
    optimizer = torch.optim.AdamW(model.parameters())
    model(data(4, model[0].in_features, dtype=model[0].bias.dtype)).sum().backward()
    optimizer.step()
    return model, optimizer


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if field in line).split()[1])


def start(options, sizes, seed):
    options = options() if callable(options) else options
    if seed:  # a resumed run is not calibrated again
        options = options | {"calibration": None}
    model = fp8bridge.prepare(shallow_llama(seed), mesh=sizes and mesh(**sizes), **options)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01 if seed == 0 else 0.5)


def step(model, optimizer, number):
    batch = tokens(2, 8, 2 * number + replica(SAVED_ON)[0])
    model(batch, labels=batch, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def saves(options, folder):
    model, optimizer = start(options, SAVED_ON, 0)
    for number in range(2):
        step(model, optimizer, number)
    fp8bridge.save(model, folder / "run", optimizer=optimizer, extra={"step": 2})
    saved = snapshot(model, optimizer)
    step(model, optimizer, 2)
    later = snapshot(model, optimizer)
    if dist.get_rank() == 0:
        torch.save((saved, later), folder / "expected.pt")


def resumes(options, folder, sizes):
    model, optimizer = start(options, sizes, 1)
    saved, later = torch.load(folder / "expected.pt")
    assert fp8bridge.load(model, folder / "run", optimizer=optimizer) == {"step": 2}
    assert_identical(snapshot(model, optimizer), saved)
    assert optimizer.param_groups[0]["lr"] == 0.01
    if sizes == SAVED_ON:
        step(model, optimizer, 2)
        got = snapshot(model, optimizer)
        assert all(error(got[name], later[name]) < 1e-4 for name in later)
    else:
        model(tokens(2, 8), labels=tokens(2, 8)).loss.backward()
        optimizer.step()
