"""`prepare(backend="te")`, on Transformer Engine's real Python code: over the stand-in, or compiled on a GPU."""

import contextlib
import copy
import functools
import io
import os
import pickle
import subprocess
import sys

import pytest
import te_stand_in
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint_checks import assert_identical, resumes, saves, snapshot
from expert_checks import EXPERTS, moe
from packaging.version import Version
from ranks import device, mesh, values
from scripts import needs_cpu_fsdp
from sharded_checks import SUMS_GRADIENTS, assert_llama_matches, llama_step, refused, replica
from support import FP8_GRADIENT, data, error, forward_backward, llama, loaded_with_tp, mlp
from te_scenarios import delayed, gradient, own_layers, trained_and_fresh
from te_stand_in import CALLS
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from wrapped_checks import WAYS, trains_alike

import fp8bridge
from fp8bridge import adapters, patches
from fp8bridge._torch import fsdp
from fp8bridge.patches import ledger
from fp8bridge.versions import installed
from stacks import TE_FOLDER

pytestmark = needs_cpu_fsdp
CURRENT = {"backend": "te", "mode": "train", "recipe": "tensorwise"}


def prepare(model, **options):
    return fp8bridge.prepare(model.to(device()), "te", fallback=False, **options)


def autocast(enabled, recipe=None):
    from fp8bridge.adapters.te import package

    return package.autocast(enabled, recipe, None)


def history(layer):
    return adapters.load("te").hidden_state(layer)


@contextlib.contextmanager
def counting(gemms, in_fp8=True):
    CALLS.clear()
    yield
    assert CALLS["generic_gemm"] == gemms
    assert te_stand_in.IS_COMPILED or bool(CALLS["quantize"]) == in_fp8


def matches_its_own_linear():
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling

    model, x = mlp(32, 48).to(device()), data(32, 32, device=device())
    model[0].bias.data = model[0].bias.bfloat16().float()  # its own Linear rounds the bias so
    parameters, own = list(model.parameters()), te.Linear(32, 48, bias=True)
    own.load_state_dict(model[0].state_dict(), strict=False)
    prepare(model)
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and list(model.state_dict()) == [
        "0.weight",
        "0.bias",
    ]
    with counting(3):
        got = forward_backward(model, x)
    with autocast(True, Float8CurrentScaling()):
        want = forward_backward(nn.Sequential(own), x)
    assert all(error(got[name], want[name]) < 1e-5 for name in want)
    assert torch.equal(copy.deepcopy(model)(x), got["output"])

    model = prepare(mlp(32, 48))
    for tokens in (data(3, 7, 32), data(1, 32), data(0, 32)):
        got, want = forward_backward(model, tokens.to(device())), forward_backward(mlp(32, 48), tokens)
        assert all(error(got[name], want[name]) < FP8_GRADIENT for name in want)
    with counting(1, in_fp8=False), autocast(False):
        assert error(model(x), mlp(32, 48)(x.cpu())) < (1e-6 if device() == "cpu" else 1e-3)

    report = fp8bridge.report(prepare(mlp(32, 10, 32, 32)))
    assert report.converted == ["4"] and "multiples of 16" in report.skipped["0"]
    assert report.layers[0].kernel == "Transformer Engine"
    refused("no mode='inference'.*'native'", mlp(32, 32), None, backend="te", mode="inference")
    if Version(installed("transformers")).major >= 5:
        assert "backend='native' converts them" in fp8bridge.report(prepare(moe())).skipped[EXPERTS]
    refused("no recipe 'rowwise'", mlp(32, 32), None, backend="te", recipe="rowwise")
    split = prepare(mlp(32, 48, 32, 32), mesh=mesh(tp=2), tp_plan={"0": "colwise", "2": "rowwise"})
    assert fp8bridge.report(split).converted == ["4"] and "on each rank" in fp8bridge.report(split).skipped["2"]


def history_advances_once():
    recipe, x = delayed(), data(16, 32, device=device()) * (1 + dist.get_rank())
    model = prepare(mlp(32, 48, 32), mesh=mesh(), recipe=recipe)
    for step in (1, 2, 3):
        with autocast(True, recipe) if step == 3 else contextlib.nullcontext():
            out = model(x)
        out.sum().backward()
        for side in ("fwd", "bwd"):
            for layer in model[::2]:
                filled = history(layer)[f"scaling_{side}.amax_history"][:, 0].nonzero().flatten()
                assert filled.tolist() == list(range(8 - step, 8)), "a second advance would leave a gap"
    assert history(model[0])["scaling_fwd.amax_history"].max() == 2 * data(16, 32).abs().max(), "that of both ranks"


def history_survives_validation_and_copying():
    model, x = prepare(mlp(32, 32), recipe=delayed()), data(16, 32, device=device()) * 2000
    with torch.inference_mode():
        model(x)
    model(x).sum().backward()
    assert torch.equal(copy.deepcopy(model)(x), model(x)) and error(model(x), mlp(32, 32)(x.cpu())) < FP8_GRADIENT
    model.load_state_dict(model.state_dict() | {"0._extra_state": torch.empty(0)})


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.blocks = reentrant, nn.ModuleList(mlp(32, 48, 32, seed=seed) for seed in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def checkpointing_changes_nothing():
    def gradients(reentrant, recipe):
        model, found = prepare(Checkpointed(reentrant), recipe=recipe), []
        for step in range(3):  # two forwards wait for each backward, with scales of their own
            inputs = [data(16, 32, seed=step, device=device()).mul(size + step).requires_grad_() for size in (1, 5)]
            CALLS.clear()
            sum(model(x).square().mean() for x in inputs).backward()
            found += [each.grad.flatten().clone() for each in model.parameters()]
            assert CALLS["generic_gemm"] == 24 if reentrant is None else CALLS["generic_gemm"] > 24
        return torch.cat(found)

    for recipe in (lambda: None, delayed):
        want = gradients(None, recipe())
        assert all(error(gradients(reentrant, recipe()), want) < 1e-6 for reentrant in (False, True))


def sequence_parallel():
    plan = {"0": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel(output_layouts=Shard(1))}
    x, over, rank = data(2, 6, 32, device=device()), mesh(tp=2), dist.get_rank()
    first = prepare(parallelize_module(mlp(32, 64, 32).to(device()), over, plan))
    for model in (first, parallelize_module(prepare(mlp(32, 64, 32)), over, plan)):
        want = mlp(32, 64, 32).to(device())
        with counting(5):
            (out := model(x.chunk(2, 1)[rank])).backward(x.chunk(2, 1)[rank])
        want(x).backward(x)
        assert 0 < error(out, want(x).chunk(2, 1)[rank]) < FP8_GRADIENT
        pairs = zip(model.parameters(), want.parameters(), strict=True)
        assert all(error(values(ours.grad), theirs.grad) < FP8_GRADIENT for ours, theirs in pairs)


@pytest.mark.parametrize(
    "check",
    [
        matches_its_own_linear,
        history_advances_once,
        history_survives_validation_and_copying,
        checkpointing_changes_nothing,
        sequence_parallel,
    ],
)
@pytest.mark.covers("TP", options=CURRENT)
@pytest.mark.expects_warning("of the weights are in FP8")
def test_on_two_ranks(te_two, check):
    te_two.run(check)


SIZES = {"dp_shard": 2, "tp": 2}
build = functools.partial(llama, tie_word_embeddings=False)


def llama_matches(folder):
    model = build() if folder is None else loaded_with_tp(build(), mesh(**SIZES), folder)
    prepare(model, mesh=mesh(**SIZES))
    with counting(14 * 3 + 14, in_fp8=False), autocast(False):
        logits, _, got = llama_step(model, [replica(SIZES)[0]])
    want_logits, _, want = llama_step(build().to(device()), range(2))
    tolerance, factor = 1e-5 if device() == "cpu" else 1e-2, 2 if SUMS_GRADIENTS and device() == "cpu" else 1
    assert error(logits[0], want_logits[replica(SIZES)[0]]) < tolerance
    assert all(error(got[name] / factor, want[name]) < tolerance for name in want)
    fsdp.reshard(model)
    if folder is None:
        norm = values(torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))) / factor
        assert error(norm, torch.cat([each.flatten() for each in want.values()]).double().norm()) < tolerance
    model.zero_grad()
    CALLS.clear()
    assert_llama_matches(model, {"backend": "te"}, SIZES, build, clips=folder is None)
    assert CALLS["generic_gemm"] >= 56


@pytest.mark.parametrize("by_transformers", [False, True])
@pytest.mark.covers("TP + FSDP2", options=CURRENT)
def test_a_llama_on_tp_and_fsdp(te_four, by_transformers, tmp_path):
    te_four.run(llama_matches, tmp_path if by_transformers else None)


@pytest.mark.covers(*WAYS, options=CURRENT)
def test_data_parallel_training(te_four):
    te_four.run(trains_alike, CURRENT)


def sees_the_updates_of_an_fp8_weight(is_delayed):
    def multiplied():
        return model(torch.eye(256, device=device())).detach().t().cpu()

    floats = nn.Sequential(nn.Linear(256, 256, bias=False))
    start = floats[0].weight.data = (
        fp8bridge.prepare(copy.deepcopy(floats), mode="inference", recipe="tensorwise")[0].weight + 0
    )
    model, update = prepare(copy.deepcopy(floats), **{"recipe": delayed()} if is_delayed else {}), data(256, 256) * 2e-4
    multiplied()  # delayed scaling measures first
    assert error(multiplied(), start) < 1e-5
    model[0].weight.data += update.to(device())
    assert float(((multiplied() - start) * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("is_delayed", [False, True])
def test_training_sees_the_updates_of_an_fp8_weight(te_one, is_delayed):
    te_one.run(sees_the_updates_of_an_fp8_weight, is_delayed)


def amax_stays_within_the_mesh():
    model = prepare(mlp(32, 32), mesh=mesh(pp=2, dp_shard=2), recipe=delayed())
    model(torch.full((16, 32), 1.0 + dist.get_rank(), device=device())).sum().backward()
    assert history(model[0])["scaling_fwd.amax_history"].max() == (2, 4)[dist.get_rank() // 2]


def test_each_pipeline_stage_has_its_own_amax(te_four):
    te_four.run(amax_stays_within_the_mesh)


def with_history():
    return {"backend": "te", "recipe": delayed()}


def resumes_alone(folder):
    """Its list of delayed layers is global, and holds those of earlier tests."""
    from fp8bridge.adapters.te import package

    package.state().reset()
    options = with_history()
    options["recipe"].reduce_amax = False
    resumes(options, folder, None)
    package.state().reset()


@pytest.mark.parametrize("te_device", ["cpu"], indirect=True)
@pytest.mark.covers("one process", "FSDP2", "TP + FSDP2", options=CURRENT | {"recipe": "DelayedScaling"})
def test_delayed_history_is_saved_and_resumed(te_four, te_three, tmp_path):
    te_four.run(saves, with_history, tmp_path)
    for sizes in (SIZES, {"dp_shard": 4}):
        te_four.run(resumes, with_history, tmp_path, sizes)
    te_three.run(resumes, with_history, tmp_path, {"dp_shard": 3})
    te_three.run(resumes_alone, tmp_path)
    assert torch.load(tmp_path / "expected.pt")[0]["model.layers.0.mlp.up_projscaling_bwd.amax_history"].any()


def needs_its_head_named_again(folder):
    fp8bridge.save(source := prepare(llama(tie_word_embeddings=False), include="lm_head"), folder)
    with pytest.raises(fp8bridge.Error, match=r"lm_head was saved with mode='train'.* and has float"):
        fp8bridge.load(prepare(llama(1, tie_word_embeddings=False)), folder)
    fp8bridge.load(named := prepare(llama(1, tie_word_embeddings=False), include="lm_head"), folder)
    assert_identical(snapshot(named), snapshot(source))


def test_a_checkpoint_does_not_make_a_float_layer_train(te_one, tmp_path):
    te_one.run(needs_its_head_named_again, tmp_path)


def history_survives_torchs_checkpoints(folder):
    def build(seed, over=None):
        return prepare(mlp(32, 32, 32, seed=seed), mesh=over, recipe=delayed())

    for number, (save, over, options) in enumerate(
        [
            (dcp.save, None, None),
            (dcp.save, mesh(), StateDictOptions(cpu_offload=True)),
            (lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result(), mesh(), None),
        ]
    ):
        trained, fresh = trained_and_fresh(functools.partial(build, over=over))
        assert history(trained[0])["scaling_bwd.amax_history"].any()
        save({"model": get_model_state_dict(trained, options=options)}, checkpoint_id=folder / str(number))
        dcp.load(state := {"model": get_model_state_dict(fresh)}, checkpoint_id=folder / str(number))
        set_model_state_dict(fresh, state["model"])
        assert_identical(snapshot(fresh), snapshot(trained))
        assert torch.equal(values(gradient(fresh)), values(gradient(trained)))
    dcp.load(state := {"model": mlp(32, 32, 32, seed=1).state_dict()}, checkpoint_id=folder / "2")
    assert torch.equal(state["model"]["0.weight"], mlp(32, 32, 32)[0].weight), "a float model reads it too"

    trained, fresh = trained_and_fresh(build)
    torch.save(trained.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_identical(snapshot(fresh), snapshot(trained))


def goes_from_training_to_serving(folder):
    trained, x = trained_and_fresh(lambda seed: prepare(mlp(32, 32, seed=seed), recipe=delayed()))[0], data(16, 32)
    want, loaded = (fp8bridge.prepare(mlp(32, 32, seed=seed).to(device()), mode="inference") for seed in range(2))
    fp8bridge.save(trained, folder / str(dist.get_rank()))
    fp8bridge.load(loaded, folder / str(dist.get_rank()))
    for model in (loaded, fp8bridge.prepare(trained, mode="inference")):
        assert_identical(snapshot(model), snapshot(want))
        with counting(0, in_fp8=False):
            assert torch.equal(model(x.to(device())), want(x.to(device())))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def a_pickle_with_code_stays_refused(folder):
    fp8bridge.patch()
    trained, fresh = trained_and_fresh(own_layers)
    content = pickle.loads(trained.state_dict()["0._extra_state"].numpy().tobytes()) | {"x": MakesAFolder(folder / "a")}
    state = trained.state_dict() | {"0._extra_state": torch.tensor(list(pickle.dumps(content)), dtype=torch.uint8)}
    if not ledger.is_on(patches.REGISTRY["te-extra-state"]):
        return  # this version refuses no pickle
    with pytest.raises(RuntimeError, match="Refusing to load pickled"):
        fresh.load_state_dict(state)
    assert not (folder / "a").exists()


@pytest.mark.parametrize(
    "check", [history_survives_torchs_checkpoints, goes_from_training_to_serving, a_pickle_with_code_stays_refused]
)
def test_with_files(te_two, check, tmp_path):
    te_two.run(check, tmp_path)


WITHOUT_KERNELS = """
import sys, warnings, pytest, torch, fp8bridge
from support import data, error, forward_backward, mlp
sys.path.append(sys.argv[1])
for recipe in ("tensorwise", "blockwise", "mxfp8"):
    with pytest.warns(UserWarning, match="Transformer Engine cannot be imported"):
        model = fp8bridge.prepare(mlp(32, 144, 32), "te", recipe=recipe)
    assert "as a fallback" in fp8bridge.report(model).layers[0].kernel
    got, want = (forward_backward(each, data(7, 32)) for each in (model, mlp(32, 144, 32)))
    assert all(error(got[name], want[name]) < 0.15 for name in want) and error(got["output"], want["output"]) > 0.01
with pytest.raises(fp8bridge.Error, match="fallback=True"):
    fp8bridge.prepare(mlp(32, 32), "te", fallback=False)
"""


@pytest.mark.skipif(not TE_FOLDER.is_dir(), reason="this stack has no Transformer Engine")
def test_without_the_compiled_extension_our_kernels_run():
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path}\n{WITHOUT_KERNELS}", TE_FOLDER]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def on_a_gpu_without_fp8():
    from unittest import mock

    from transformer_engine.common.recipe import Float8CurrentScaling, Format

    from fp8bridge.adapters.te import package

    x = data(16, 32, device=device())
    for recipe in (Float8CurrentScaling(), Float8CurrentScaling(fp8_format=Format.E4M3)):
        want = forward_backward(prepare(mlp(32, 48), recipe=recipe), x)
        with mock.patch.object(package, "fallback_reason", return_value="no FP8 here"), counting(0, in_fp8=False):
            got = forward_backward(fp8bridge.prepare(mlp(32, 48).to(device()), "te", recipe=recipe), x)
            refused(
                "no FP8 here, and DelayedScaling runs on no others", mlp(32, 32), None, backend="te", recipe=delayed()
            )
        assert all(error(got[name], want[name]) < (1e-5 if device() == "cpu" else 1e-2) for name in want)


@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_our_kernels_give_its_current_scaling(te_two):
    te_two.run(on_a_gpu_without_fp8)


def by_blocks():
    got = forward_backward(prepare(mlp(256, 256), recipe="blockwise"), data(128, 256, device="cuda"))
    assert all(
        error(got[name], want) < FP8_GRADIENT for name, want in forward_backward(mlp(256, 256), data(128, 256)).items()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("te_device", ["cuda"], indirect=True)
def test_block_scaling(te_two):
    te_two.run(by_blocks)
