"""Scripts that use ModelOpt by themselves, with the patches on."""

import ast
import contextlib
import functools
import importlib
import io
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from modelopt_scenarios import X, attention_function, fsdp1, quantize, sparsify, without_warning
from ranks import device, mesh, values
from scripts import needs_cpu_fsdp, shard
from support import data, error, held_bytes, mlp, unet, unet_loss
from torch import nn
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, StateDictType
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

import fp8bridge

pytestmark = pytest.mark.skipif(not find_spec("modelopt"), reason="this stack has no ModelOpt")
needs_diffusers = pytest.mark.skipif(not find_spec("diffusers"), reason="this stack has no diffusers")


@pytest.fixture(autouse=True)
def patched():
    fp8bridge.patch()


def test_no_other_function_lacks_a_backward():
    """Read from the source, so that plugins whose packages are not installed count too."""
    folder = Path(find_spec("modelopt").origin).parent / "torch" / "quantization"
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in folder.rglob("*.py"))
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    functions = [each for each in classes if any(ast.unparse(base).split(".")[-1] == "Function" for base in each.bases)]
    lacking = {each.name for each in functions if "backward" not in {getattr(node, "name", "") for node in each.body}}
    assert len(functions) > 5 and lacking <= {"FP8SDPA"}


@needs_diffusers
def test_onnx_export_still_gets_the_symbolic(monkeypatch):
    class Attention(nn.Module):
        def forward(self, x):
            return function.apply(x, x, x, None, 0.0, False, None, *[torch.tensor(1.0)] * 3, "Half", True)

    function = attention_function()
    monkeypatch.setattr(function, "symbolic", staticmethod(lambda graph, x, *rest: graph.op("Softsign", x)))
    torch.onnx.export(Attention(), (data(1, 2, 3, 4),), file := io.BytesIO(), dynamo=False)
    assert b"Softsign" in file.getvalue()


@needs_diffusers
@pytest.mark.parametrize("way", ["script", "prepare"])
def test_the_loss_of_a_unet_falls(way):
    model = quantize(unet(), None) if way == "script" else fp8bridge.prepare(unet(), "modelopt", calibration=unet_loss)
    unet_loss(model).backward()
    unet_loss(exact := unet()).backward()
    for part in ("to_q", "to_k", "to_v", "conv1"):
        got, want = (
            [p.grad.flatten() for name, p in each.named_parameters() if part in name] for each in (model, exact)
        )
        assert 0 < error(torch.cat(got), torch.cat(want)) < 0.5
    if way == "prepare":
        assert (
            model.conv_in.input_quantizer.amax
            and model.mid_block.attentions[0].transformer_blocks[0].attn1.q_bmm_quantizer.amax
        )
        assert "conv_in" in fp8bridge.report(model).converted
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    for _ in range(50):
        losses.append(unet_loss(model))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def mixed(seed=0):
    torch.manual_seed(seed)
    convolution = (nn.Unflatten(1, (16, 2, 2)), nn.Conv2d(16, 16, 1), nn.Flatten())
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), *convolution).to(device())


def trained(model, accumulate=contextlib.nullcontext):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    for step in range(2):
        with accumulate():
            model(data(16, 32, seed=step, device=device())).square().mean().backward()
        model(data(16, 32, seed=10 + step, device=device())).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_pruned(weight):
    groups = values(weight).movedim(1, -1).reshape(-1, 4)
    assert ((groups == 0).sum(1) >= 2).all()


def under_fsdp1(order, options):
    fp8bridge.patch()
    importlib.import_module("modelopt.torch.sparsity")  # as a script does, before it wraps anything
    policy, x = functools.partial(size_based_auto_wrap_policy, min_num_params=3000), X.to(device())
    wrap = functools.partial(
        fsdp1, auto_wrap_policy=policy, device_id=torch.empty(0, device=device()).device, **options
    )
    seed = dist.get_rank() * options.get("sync_module_states", 0)
    model = wrap(sparsify(mixed(seed))) if order == "before" else wrap(mixed())
    if order == "after":
        sparsify(model)
    assert "Conv2d" in repr(model)
    want = trained(sparsify(mixed()))(x)
    assert error(trained(model, model.no_sync)(x), want) < 1e-5 and "Conv2d" in repr(model)
    with FullyShardedDataParallel.summon_full_params(model):
        assert_pruned(model.module[2].module.weight)
        assert_pruned(model.module[4].weight)
    for kind in (StateDictType.FULL_STATE_DICT, StateDictType.SHARDED_STATE_DICT):
        other = wrap(sparsify(mixed(5)))
        with (
            FullyShardedDataParallel.state_dict_type(model, kind),
            FullyShardedDataParallel.state_dict_type(other, kind),
        ):
            other.load_state_dict(state := model.state_dict())
        assert error(other(x), want) < 1e-5 and error(model(x), want) < 1e-5
        if kind is StateDictType.FULL_STATE_DICT:
            assert_pruned(state["2.weight"])


@pytest.mark.parametrize("original", [False, True], ids=["flat", "original"])
@pytest.mark.parametrize("order", ["before", "after"])
def test_masks_under_fsdp1(two, order, original):
    two.run(under_fsdp1, order, {"use_orig_params": original})


def synchronized():
    # FSDP1 refuses CPU tensors here, though gloo can send them.
    with mock.patch("torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states"):
        under_fsdp1("before", {"sync_module_states": True})
        stored = fsdp1(fp8bridge.prepare(mixed(dist.get_rank()), mode="inference"), sync_module_states=True)
    assert torch.equal(stored(X), fp8bridge.prepare(mixed(), mode="inference")(X))


@pytest.mark.expects_warning("FSDP1 cannot shard")
def test_fsdp1_takes_the_masks_and_stored_weights_of_rank_0(two):
    two.run(synchronized)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"cpu_offload": CPUOffload(True)}, {"sync_module_states": True}], ids=str)
def test_modelopt_masks_under_fsdp1_on_one_gpu(one_card, options):
    one_card.run(under_fsdp1, "before", options)


def amax_on_the_cpu():
    fp8bridge.patch()
    with without_warning("Failed to synchronize"):
        model = quantize(mlp(32, 32), lambda model: model(X * (1 + dist.get_rank())))
    assert model[0].input_quantizer.amax == dist.get_world_size() * X.abs().max()


@pytest.mark.gpu
def test_modelopt_amax_on_the_cpu_goes_through_nccl(tmp_path):
    from ranks import Ranks

    ranks = Ranks(1, tmp_path, "cuda", "nccl")
    ranks.run(amax_on_the_cpu)
    ranks.stop()


def under_fsdp2_or_tp(order, sizes):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    fp8bridge.patch()
    over = mesh(**sizes)

    def sharded(model):
        if "tp" in sizes:
            parallelize_module(model, over["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return shard(model, over["dp_shard"]) if "dp_shard" in sizes else model

    model = sharded(sparsify(mixed())) if order == "before" else sparsify(sharded(mixed()))
    assert held_bytes(model[2]._weight_mask) == 64 * 64 / over.size()
    assert all(torch.equal(values(model[index].weight), sparsify(mixed())[index].weight) for index in (0, 2))
    assert error(model(X), sparsify(mixed())(X)) < 1e-6
    if dist.get_rank() == 0:
        assert "Conv2d" in repr(model), "one rank may print the model by itself"
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    for _ in range(2):
        model(X).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for name in ("0", "2", "4"):
        assert_pruned(model.get_submodule(name)._parameters["weight"].detach())
    model.load_state_dict(sharded(sparsify(mixed(5))).state_dict())
    assert error(model(X), sparsify(mixed(5))(X)) < 1e-6, "a stale mask"


@needs_cpu_fsdp
@pytest.mark.parametrize("order", ["before", "after"])
def test_masks_under_fsdp2_and_tp(two, four, order):
    two.run(under_fsdp2_or_tp, order, {"dp_shard": 2})
    two.run(under_fsdp2_or_tp, order, {"tp": 2})
    four.run(under_fsdp2_or_tp, order, {"dp_shard": 2, "tp": 2})
