"""Each patch against the failure that it cures.

With all patches on, a scenario gives the right values. With its own patch off it fails, if the installed version has
the defect; if not, the patch has stayed off and the scenario still passes.
"""

import copy
import importlib
import os
import re
import warnings
from importlib.metadata import version
from importlib.util import find_spec
from unittest import mock

import accelerate_scenarios  # noqa: F401  they register themselves
import accelerated
import file_scenarios  # noqa: F401
import launcher_scenarios  # noqa: F401
import modelopt_scenarios
import pytest
import te_scenarios  # noqa: F401
import torch
import torch.distributed as dist
import torch_scenarios  # noqa: F401
import workflow_scenarios  # noqa: F401
from cuda_rules import strict_scaled_mm
from ranks import mesh, values
from scripts import GENERATIONS, SCENARIOS, cures, fp8_train, gradient_factor, needs_cpu_fsdp, quantize, shard
from sharded_checks import gathered_bytes
from support import FP8_GRADIENT, FP8_OUTPUT, data, error, forward_backward, held_bytes, mlp
from torch import nn

import fp8bridge
from fp8bridge import patches
from fp8bridge.patches import ledger


@cures("torchao-tensor-ops")
def missing_ops():
    weight = quantize(mlp(32, 48))[0].weight
    assert torch.equal(weight.abs(), weight.dequantize().abs())


@cures("torchao-fsdp-hooks", "all_gather_copy_in|floats", ranks="two")
def quantize_then_shard():
    model, x = shard(quantize(mlp(256, 64))), data(5, 256)
    with torch.no_grad(), gathered_bytes() as sent:
        out = model(x)
    assert sent and sum(sent) <= 1.1 * 256 * 64 / 2, "floats"
    assert torch.equal(out, quantize(mlp(256, 64))(x))
    model.reshard()
    assert held_bytes(model[0].weight) <= 1.1 * 256 * 64 / 2


@cures("torchao-zero-amax", "NaN")
def zero_row():
    model = mlp(32, 48)
    model[0].weight.data[5] = 0
    assert not quantize(model)[0].weight.dequantize()[5].any(), "NaN"


@cures("torchao-optimizer-dtype", "expected dtype", ranks="two")
def a_quantized_optimizer_on_sharded_bf16_weights():
    import torchao

    if not hasattr(torchao, "optim") or not hasattr(torch.compiler, "set_stance"):
        return
    whole, sharded = mlp(256, 64, dtype=torch.bfloat16), shard(mlp(256, 64, dtype=torch.bfloat16))
    for model in (whole, sharded):
        optimizer = torchao.optim.AdamW8bit([model[0].weight], lr=0.01)
        for _ in range(2):
            model(data(5, 256, dtype=torch.bfloat16)).sum().backward()
            with torch.compiler.set_stance("force_eager"):
                optimizer.step()
    assert error(sharded[0].weight.full_tensor(), whole[0].weight) < 1e-2


@cures("torchao-blockwise-layer")
def blockwise_training_with_a_bias():
    from torchao.quantization import quantize_

    config = pytest.importorskip("torchao.prototype.blockwise_fp8_training.linear").Float8BlockwiseLinearConfig()
    quantize_(model := mlp(128, 96), config)
    want = forward_backward(fp8bridge.prepare(mlp(128, 96), recipe="blockwise"), data(8, 128))
    assert all(error(each, want[name]) < 1e-5 for name, each in forward_backward(model, data(8, 128)).items())


@cures("torchao-device-check", "no warning")
def dynamic_activations_on_a_cpu():
    reference, x = mlp(32, 48, 32, dtype=torch.bfloat16), data(5, 32, dtype=torch.bfloat16)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        models = [quantize(copy.deepcopy(reference), kind) for kind in ("tensor", "row")]
    assert sum("fp8bridge" in str(warning.message) for warning in warned) == 1, "no warning"
    want = forward_backward(reference, x)
    for got in (forward_backward(model, x) for model in models):
        assert error(got["output"], want["output"]) < FP8_OUTPUT and error(got["input"], want["input"]) < FP8_GRADIENT


@cures("accelerate-offloading", "positional argument|layout_tensor", needs="accelerate")
def offloading():
    from accelerate import cpu_offload

    for kind in ("weight", "tensor"):
        model, x = quantize(mlp(32, 48, 32), kind), data(5, 32)
        want = model(x)
        cpu_offload(model, execution_device="cpu")
        assert model[0].weight.is_meta and all(torch.equal(model(x), want) for _ in range(2))


@cures("peft-lora", needs="peft")
def lora_merge():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["0", "2"], init_lora_weights=False)
    for options in GENERATIONS:
        model, x = peft.get_peft_model(quantize(mlp(32, 64, 32), **options), config).eval(), data(16, 32)
        want = model(x)
        merged = model.merge_and_unload()
        assert error(merged(x), want) < FP8_OUTPUT and held_bytes(merged[0].weight) < 2 * 32 * 64


@cures("torch-ddp-broadcast", "rank 0's", ranks="two")
def ddp():
    def make(seed):
        model = quantize(mlp(32, 64, 32, seed=seed), filter_fn=lambda _, name: name == "2")
        # Scales that quantizing these values anew would not choose, as in a checkpoint from elsewhere.
        model[2].weight = nn.Parameter(quantize(mlp(128, 32, seed=seed))[0].weight[:, :64].clone(), requires_grad=False)
        return model

    model, first = make(dist.get_rank()), make(0)
    wrapped = nn.parallel.DistributedDataParallel(model)
    dist.all_gather_object(verdicts := [None, None], torch.equal(model[2].weight, first[2].weight))
    assert all(verdicts), "these are not rank 0's weights"
    wrapped(data(16, 32, seed=dist.get_rank())).square().mean().backward()
    (sum(first(data(16, 32, seed=rank)).square().mean() for rank in range(2)) / 2).backward()
    assert error(model[0].weight.grad, first[0].weight.grad) < 1e-5


@cures("torch-fsdp1-stored", ranks="two")
def stored_weights_under_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model, x = quantize(mlp(32, 64, 32)), data(5, 32)
    want = model(x)
    assert torch.equal(FullyShardedDataParallel(model, device_id=torch.device("cpu"))(x), want)
    assert held_bytes(model[0].weight) < 1.2 * 32 * 64, "no longer FP8"


@cures("torchao-sharded-weights", "aten.alias", ranks="two")  # older DTensors fail sooner, in the op table
def shard_then_quantize():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def split(model):
        return parallelize_module(model, mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})

    x = data(16, 32)
    for kind in ("weight", "tensor"):
        want = quantize(mlp(32, 64, 32), kind)(x)
        for model in (quantize(shard(mlp(32, 64, 32)), kind), quantize(split(mlp(32, 64, 32)), kind)):
            assert error(model(x), want) < 1e-5
    assert error(split(quantize(mlp(32, 64, 32), "tensor"))(x), want) < 1e-5


@cures("accelerate-efficient-loading", "FP8 against floats", ranks="two", needs="accelerate")
def loading_from_rank_0():
    from accelerate.utils import fsdp_utils

    if not hasattr(fsdp_utils, "fsdp2_load_full_state_dict"):
        return
    first, full = quantize(mlp(32, 64)), quantize(mlp(32, 64, seed=dist.get_rank())).state_dict()
    model, broadcast = shard(quantize(mlp(32, 64, seed=5))), dist.broadcast

    def checked(tensor, *args, **kwargs):  # a mismatch would abort the ranks
        kinds = [None, None]
        dist.all_gather_object(kinds, type(tensor).__name__)
        assert kinds[0] == kinds[1], "FP8 against floats"
        return broadcast(tensor, *args, **kwargs)

    with mock.patch.object(dist, "broadcast", checked):
        fsdp_utils.fsdp2_load_full_state_dict(accelerated.accelerator(), model, full)
    assert torch.equal(model(data(5, 32)), first(data(5, 32)))


@cures("torch-fsdp-fp8-gather", "floats", ranks="two")
def gathering_training_weights():
    model, whole = (fp8bridge.prepare(mlp(32, 33, 32)) for _ in range(2))
    with gathered_bytes() as sent:
        assert error(shard(model)(data(7, 32)), whole(data(7, 32))) < 1e-5
    # A byte for each weight, four for each bias, and four for the scale.
    assert sent == [17 * (32 + 4) + 4, 16 * (33 + 4) + 4], "floats"


def gathered_training(rows):
    models = [mlp(32, rows) for _ in range(2)]
    for model in models:
        model[0].bias = None  # beside a float parameter, FSDP itself sends bytes
    return shard(fp8_train(models[0], enable_fsdp_float8_all_gather=True)), fp8_train(models[1])


@cures("torchao-all-gather", ranks="two")
def fp8_all_gather():
    factor = gradient_factor(mesh())
    for rows in (32, 33, 1):
        models = gathered_training(rows)
        for _ in range(2):
            got, want = (forward_backward(model, data(16, 32)) for model in models)
            assert error(got["output"], want["output"]) < 1e-5
            assert error(values(got["0.weight"]) / factor, want["0.weight"]) < 1e-5


@cures("torchao-stale-scale", "stale", ranks="two")
def precomputed_scales():
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    def grow(model):
        model[0].weight.data.mul_(8)

    def step(model):
        model[0].weight.grad = -torch.ones_like(model[0].weight)
        torch.optim.AdamW([model[0].weight], lr=1.0, fused=True).step()

    @torch.no_grad()
    def grow_a_view(model):
        model[0].weight.t().mul_(8)

    for change in (grow, step, grow_a_view):
        model, whole = gathered_training(32)
        precompute_float8_dynamic_scale_for_fsdp(model)
        for module in (model, whole):
            change(module)
        assert error(model(data(16, 32)), whole(data(16, 32))) < 1e-5, "stale"


@cures("torchao-ties", "untied")
def ties():
    def tied(**options):
        model = nn.Sequential(nn.Embedding(48, 32), nn.Linear(32, 32), nn.Linear(32, 48))
        model[2].weight = model[0].weight
        return fp8_train(model, **options)

    model = tied(enable_fsdp_float8_all_gather=True)
    assert model[2].weight is model[0].weight, "untied"
    assert hasattr(model[1].weight, "fsdp_pre_all_gather")


def with_tensor_parallel(wrap=None, **options):
    from torch.distributed.tensor.parallel import parallelize_module
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp
    from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel

    both = mesh(dp_shard=2, tp=2)
    factor, whole = gradient_factor(both["dp_shard"]), fp8_train(mlp(32, 64, 32))
    model = fp8_train(mlp(32, 64, 32), enable_fsdp_float8_all_gather=True)
    parallelize_module(model, both["tp"], {"0": Float8ColwiseParallel(**options), "2": Float8RowwiseParallel()})
    model = shard(model if wrap is None else nn.Sequential(wrap(model)), both["dp_shard"])
    precompute_float8_dynamic_scale_for_fsdp(model)
    x = data(16, 32)
    exact = mlp(32, 64, 32)
    outputs = [model(x.chunk(2)[both["tp"].get_local_rank()] if options else x), whole(x), exact(x)]
    for output in outputs:
        output.square().mean().backward()
    assert error(*outputs[:2]) < 1e-5
    # Under TP the gradients are rounded differently, so the measure is the distance from float.
    for ours, theirs, true in zip(model.parameters(), whole.parameters(), exact.parameters(), strict=True):
        assert error(values(ours.grad) / factor, true.grad) <= 1.5 * error(theirs.grad, true.grad)


cures("torchao-double-cast", ranks="four")(with_tensor_parallel)


@cures("torchao-token-count")
def odd_sizes():
    for count, widths in ((21, (32, 48)), (1, (33, 19))):
        model, x = mlp(*widths), data(count, widths[0])
        want = forward_backward(model, x)
        with strict_scaled_mm() as calls:
            got = forward_backward(fp8_train(model, emulate=False), x)
        assert len(calls) == 3 and all(error(got[name], want[name]) < FP8_GRADIENT for name in want)


@cures("torchao-training-ops")
def training_tensor_ops():
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

    by_rows = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    for options in ({}, by_rows):
        got = hp_tensor_to_float8_dynamic(data(16, 32), torch.float8_e4m3fn, None, **options)
        want = got.to_original_precision()
        for op in (
            torch.abs,
            lambda t: t.permute(1, 0),
            lambda t: t[3],
            lambda t: t[3:9, 4:],
            lambda t: t.split([5, 11])[1],
            lambda t: t.unsqueeze(0),
            lambda t: t.clone(),
            lambda t: t.amax(1),
            lambda t: nn.functional.pad(t, (0, 0, 0, 3)),
        ):
            assert torch.equal(values(op(got)), op(want))


def documented(name):
    return "|".join(re.escape(each).replace("…", ".*") for each in patches.REGISTRY[name].errors)


# With these on, the failure shows in another way, or not at all.
HIDDEN_BY = {"torchao-double-cast": ["torchao-training-ops"]}
HIDDEN_BY |= dict.fromkeys(
    ("diffusers-group-offload", "diffusers-save-pretrained", "transformers-save-pretrained"), ("safetensors-weights",)
)


def check(name):
    scenario, failure, _, _ = SCENARIOS[name]
    patches.disable(patches.REGISTRY)
    fp8bridge.patch()
    importlib.import_module(patches.REGISTRY[name].module)
    scenario()
    was_on = ledger.is_on(patches.REGISTRY[name])
    off = [name, *HIDDEN_BY.get(name, ())]
    patches.disable(off)
    try:
        if was_on:
            with (
                pytest.raises(
                    (Exception, pytest.fail.Exception), match="|".join(filter(None, [documented(name), failure]))
                ),
                mock.patch.dict(os.environ, FP8BRIDGE_DISABLE=",".join(off)),  # or prepare would switch them on again
            ):
                scenario()
        else:
            scenario()
    finally:
        fp8bridge.patch()


WITHOUT_FSDP2 = ("torch-ddp-broadcast", "torch-fsdp1-stored", *modelopt_scenarios.WITHOUT_FSDP2)


NEED_TE = [name for name, (_, _, ranks, _) in SCENARIOS.items() if ranks in ("te_two", "te_four")]


@pytest.mark.parametrize("name", NEED_TE)
@pytest.mark.expects_warning("Nothing to convert")
def test_a_patch_for_transformer_engine_is_on_exactly_where_it_cures_a_failure(name, te_two, te_four):
    {"te_two": te_two, "te_four": te_four}[SCENARIOS[name][2]].run(check, name)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.launchers] * ("deepspeed" in name))
        for name in patches.REGISTRY
        if name not in NEED_TE
    ],
)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's", "FSDP1 cannot shard", "has no tokenizer")
def test_a_patch_is_on_exactly_where_it_cures_a_failure(name, request):
    _, _, ranks, needs = SCENARIOS[name]
    if ranks and name not in WITHOUT_FSDP2 and needs_cpu_fsdp.args[0]:
        pytest.skip(needs_cpu_fsdp.kwargs["reason"])
    for package in filter(None, (needs, patches.REGISTRY[name].package)):
        if not find_spec(package):
            pytest.skip(f"this stack has no {package}")
    if name == "accelerate-efficient-loading" and version("accelerate").startswith("1.7."):
        pytest.skip("this version loads onto CUDA alone")
    if name == "torchao-blockwise-layer" and (failure := patches.import_failure(patches.REGISTRY[name].module)):
        pytest.skip(failure)  # an old torchao lacks it, and it needs Triton
    if name == "torch-trace-stored" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    if ranks:
        request.getfixturevalue(ranks).run(check, name)
    else:
        check(name)


def with_no_patch(name):
    patches.disable(patches.REGISTRY)
    with pytest.raises(Exception, match=documented(name)):
        SCENARIOS[name][0]()


@needs_cpu_fsdp
@pytest.mark.parametrize("name", ["torchao-fsdp-hooks", "torch-ddp-broadcast"])
def test_the_documented_error_where_the_op_table_would_hide_it(two, name):
    two.run(with_no_patch, name)


def compiled_with_checkpointing():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    fp8bridge.patch()
    with_tensor_parallel(lambda model: torch.compile(checkpoint_wrapper(model), backend="aot_eager"))


def sequence_parallel():
    from torch.distributed.tensor import Shard

    fp8bridge.patch()
    with_tensor_parallel(input_layouts=Shard(0))


@needs_cpu_fsdp
@pytest.mark.parametrize("variant", [compiled_with_checkpointing, sequence_parallel])
def test_fp8_all_gather_with_tensor_parallel(four, variant):
    four.run(variant)


def precompute_saves_the_all_reduce():
    from torchao.float8 import float8_utils, precompute_float8_dynamic_scale_for_fsdp

    fp8bridge.patch()
    for rows in (32, 33, 1):
        model, whole = gathered_training(rows)
        precompute_float8_dynamic_scale_for_fsdp(model)
        with mock.patch.object(float8_utils, "tensor_to_amax", wraps=float8_utils.tensor_to_amax) as amax:
            got = model(data(16, 32))
        assert amax.call_count == 1, "only the input needs an amax"
        assert error(got, whole(data(16, 32))) < 1e-5


@needs_cpu_fsdp
def test_a_fresh_precomputed_scale_is_used_on_every_rank(two):
    two.run(precompute_saves_the_all_reduce)


def fp8_all_gather_under_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    fp8bridge.patch()
    whole, model = (fp8_train(mlp(32, 64, 32), enable_fsdp_float8_all_gather=gathers) for gathers in (False, True))
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    for each in (whole, model):
        each(data(16, 32)).square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.5).step()
    assert error(model(data(16, 32)), whole(data(16, 32))) < 1e-5


def test_fsdp1_trains_a_model_that_was_set_up_for_the_fp8_all_gather(two):
    two.run(fp8_all_gather_under_fsdp1)


@pytest.mark.skipif(version("torchao").startswith("0.6."), reason="this torchao cannot do it either")
def test_a_training_tensor_with_one_scale_transposes_whatever_axis_it_names():
    from fp8bridge.adapters.torchao.training_tensor import TrainingTensor

    fp8bridge.patch()
    codes = data(4, 8).to(torch.float8_e4m3fn)
    for axis in (0, -1):
        turned = TrainingTensor(codes, torch.tensor(2.0), torch.float32, None, axiswise_dim=axis).transpose(0, 1)
        assert torch.equal(turned.dequantize(), codes.float().t() / 2)
