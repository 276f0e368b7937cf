"""`save` and `load`: against torch.distributed.checkpoint, over many layers, and on 512 simulated ranks."""

import statistics
import tempfile
import warnings
from pathlib import Path

import simulated_ranks
import torch
import torch.distributed.checkpoint as dcp
from timing import DEVICE, added_resident_bytes, paired, speedup
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fp8bridge


def layers(count, width):
    return nn.Sequential(*(nn.Linear(width, width, device=DEVICE) for _ in range(count)))


def with_adamw(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def dcp_save(model, optimizer, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder, no_dist=True)


def dcp_load(model, optimizer, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def _against_dcp(count, width, folder):
    model, optimizer = with_adamw(layers(count, width))
    works = {
        "save": {
            "ours": lambda: fp8bridge.save(model, folder / "ours", optimizer=optimizer),
            "DCP": lambda: dcp_save(model, optimizer, folder / "dcp"),
        },
        "load": {
            "ours": lambda: fp8bridge.load(model, folder / "ours", optimizer=optimizer),
            "DCP": lambda: dcp_load(model, optimizer, folder / "dcp"),
        },
    }
    size = f"{3 * sum(each.nbytes for each in model.parameters()) / 1e6:.0f}"
    for title, steps in works.items():
        samples = paired(steps)
        seconds = f"{statistics.median(samples['ours']):.2f}"
        yield title, f"{count} of {width} x {width}", size, seconds, speedup(samples, "ours", "DCP")


def checkpoints(quick):
    yield "A float model and its AdamW, in one process", ("work", "layers" + " " * 12, "MB", "seconds", "vs DCP")
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    for count, width in [(2, 16)] if quick else [(24, 2048), (1000, 128)]:
        with tempfile.TemporaryDirectory() as folder:
            yield from _against_dcp(count, width, Path(folder))


def _over_layers(counts, mode, folder):
    models = {count: fp8bridge.prepare(layers(count, 16), mode=mode) for count in counts}
    for work in (fp8bridge.save, fp8bridge.load):
        samples = paired({n: lambda n=n, work=work: work(models[n], folder / str(n)) for n in counts})
        seconds = (f"{statistics.median(samples[count]):.2f}" for count in counts)
        yield work.__name__, mode, *seconds, speedup(samples, *counts)


def many_layers(quick):
    counts = (2, 20) if quick else (1000, 10000)
    yield "Checkpoints of many small layers", ("work", "mode     ", *(f"{n} layers, s" for n in counts), "growth")
    for mode in ("train", "inference"):
        with tempfile.TemporaryDirectory() as folder:
            yield from _over_layers(counts, mode, Path(folder))


def saving_memory(quick):
    yield "Host memory that a save adds", ("wait ", "state MB", "largest tensor MB", "added MB")
    model, optimizer = with_adamw(layers(*((2, 16) if quick else (8, 2048))))
    ema = {name: each.detach().clone() for name, each in model.named_parameters()}
    sizes = (4 * sum(each.nbytes for each in ema.values()), max(each.nbytes for each in ema.values()))

    def save(wait):
        with tempfile.TemporaryDirectory() as folder:
            future = fp8bridge.save(model, folder, optimizer=optimizer, extra={"ema": ema}, wait=wait)
            return future and future.result()

    for wait in (True, False):
        yield wait, *(f"{each / 1e6:.0f}" for each in (*sizes, added_resident_bytes(lambda wait=wait: save(wait))))


def many_ranks(quick):
    count, depth = (16, 1) if quick else (512, 80)
    yield (
        f"A Llama of {depth} layers and its AdamW, on {count} simulated ranks",
        ("rank       ", "work", "CPU s", "added MiB", "kB received", "files opened", "manifest kB"),
    )
    for title, costs in zip(("coordinator", "any other"), simulated_ranks.measure(count, depth), strict=True):
        for work, cost in costs.items():
            figures = (cost.added_bytes / 2**20, cost.received_bytes / 1e3, len(cost.opened), cost.manifest_bytes / 1e3)
            yield title, work, f"{cost.seconds:.2f}", *(f"{each:.0f}" for each in figures)


SUITES = {suite.__name__: suite for suite in (checkpoints, many_layers, saving_memory, many_ranks)}
