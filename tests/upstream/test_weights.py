"""Weights from torchao's own `quantize_`, in each of its tensor classes."""

import copy
import io
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchao.quantization as q
from op_checks import COLUMNS, ROWS, OpChecks, float_layer
from ranks import mesh, values
from scripts import GENERATIONS, KINDS, LOADABLE_KINDS, needs_cpu_fsdp, quantize, shard
from support import FP8_GRADIENT, FP8_OUTPUT, data, error, forward_backward, held_bytes, mlp
from torch import nn

import fp8bridge
from fp8bridge import patches
from fp8bridge.tensor.wrappers import is_fp8

BF16 = torch.bfloat16
pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
FORMS = [(kind, options) for kind in KINDS for options in GENERATIONS]
forms = pytest.mark.parametrize("form", FORMS, ids=str)


@pytest.fixture(autouse=True)
def patched():
    fp8bridge.patch()


def make(form, *widths, seed=0):
    return quantize(mlp(*widths, seed=seed, dtype=BF16), form[0], **form[1])


class TestQuantized(OpChecks):
    @pytest.fixture(params=FORMS + [("block", {})] * hasattr(q, "PerBlock"), ids=str)
    def weight(self, request):
        kind, options = request.param
        if kind == "block":  # torchao takes whole blocks only
            return lambda seed=0: quantize(float_layer(seed, 384, 256), kind).weight[:ROWS, :COLUMNS].clone()
        dtype = BF16 if kind == "row" else torch.float32
        return lambda seed=0: quantize(float_layer(seed).to(dtype), kind, **options).weight


@forms
def test_forward_backward_and_zeros(form):
    reference, x = mlp(32, 64, 32, dtype=BF16), data(2, 8, 32, dtype=BF16)
    reference[0].weight.data[5] = x[1, 3:] = 0
    model = quantize(copy.deepcopy(reference), form[0], **form[1])
    got, want = forward_backward(model, x), forward_backward(reference, x)
    assert 0.005 < error(got["output"], want["output"]) < FP8_OUTPUT
    assert error(got["input"], want["input"]) < FP8_GRADIENT
    assert torch.equal(model[0](x * 0), reference[0](x * 0)) and model(x[:0]).shape == (0, 8, 32)
    assert torch.equal(copy.deepcopy(model)(x), got["output"])


@forms
def test_state_dicts_to_and_from_float(form):
    source, x, plain = make(form, 32, 64), data(5, 32, dtype=BF16), mlp(32, 64, seed=1, dtype=BF16)
    plain.load_state_dict(source.state_dict())
    assert torch.equal(plain[0].weight, source[0].weight.dequantize())
    target = make(form, 32, 64, seed=1)
    target.load_state_dict(mlp(32, 64, dtype=BF16).state_dict())
    assert error(target(x), mlp(32, 64, dtype=BF16)(x)) < FP8_OUTPUT


@forms
def test_distributed_checkpoints(form, tmp_path):
    if form[0] not in LOADABLE_KINDS:
        pytest.skip("this torchao's weight cannot be loaded with weights_only")
    source, x = make(form, 32, 64), data(5, 32, dtype=BF16)
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    dcp.load((target := make(form, 32, 64, seed=1)).state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(target(x), source(x))


def test_patched_weights_still_load_safely():
    for kind in LOADABLE_KINDS[:2]:
        source, target, file = quantize(mlp(32, 48), kind), quantize(mlp(32, 48, seed=1), kind), io.BytesIO()
        torch.save(source.state_dict(), file)
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert torch.equal(target(data(5, 32)), source(data(5, 32)))


def test_static_activation_scales():
    make_config = getattr(q, "Float8StaticActivationFloat8WeightConfig", None) or getattr(
        q, "float8_static_activation_float8_weight", None
    )
    if make_config is None or ".prototype." in make_config.__module__:
        pytest.skip("this torchao has static FP8 scales only as a prototype, in a tensor class of its own")
    model, x = mlp(32, 48), data(2, 5, 32)
    want = model(x)
    q.quantize_(model, make_config(scale=x.abs().max() / 448))
    assert 0.005 < error(model(x), want) < FP8_OUTPUT


@forms
def test_fusing_projections(form):
    parts, x = [make(form, 32, 32, seed=seed)[0].weight for seed in range(3)], data(5, 32, dtype=BF16)
    fused = torch.cat(parts)
    assert is_fp8(fused)
    assert error(nn.functional.linear(x, fused), torch.cat([nn.functional.linear(x, p) for p in parts], 1)) < 1e-6


def test_diffusers_fuses_projections():
    module = pytest.importorskip("diffusers.models.attention_processor", reason="this stack has no diffusers")
    attention, x = quantize(module.Attention(32, heads=2, dim_head=16)), data(2, 8, 32)
    want = torch.cat([attention.to_q(x), attention.to_k(x), attention.to_v(x)], -1)
    attention.fuse_projections()
    assert error(attention.to_qkv(x), want) < 1e-5


@pytest.mark.gpu
def test_pinning_torchao_weights():
    weight = make(FORMS[0], 32, 64)[0].weight
    assert weight.pin_memory().is_pinned() and torch.equal(weight.pin_memory().cuda().cpu(), weight)


def test_what_worked_keeps_its_result():
    def results():
        int8 = mlp(32, 64)
        q.quantize_(int8, (getattr(q, "Int8WeightOnlyConfig", None) or q.int8_weight_only)())
        assert not hasattr(int8[0].weight, "fsdp_pre_all_gather")
        with pytest.raises(NotImplementedError) as raised:
            int8[0].weight.abs()
        assert not isinstance(raised.value, fp8bridge.Error)
        fp8 = quantize(mlp(32, 64))
        found = [int8(data(5, 32)), fp8(data(5, 32)), fp8[0].weight.dequantize()]
        if hasattr(getattr(q, "Float8Tensor", None), "from_hp"):
            stack, matrix = q.Float8Tensor.from_hp(data(2, 16, 32)), q.Float8Tensor.from_hp(data(16, 32))
            views = [stack[1], stack.transpose(1, 2), matrix.unsqueeze(0), matrix.view(2, 8, 32), matrix[2:9]]
            assert all(type(view) is q.Float8Tensor for view in views)
            found += [view.dequantize() for view in views]
        return found

    got = results()
    patches.disable(patches.REGISTRY)
    assert all(error(*pair) < 1e-6 for pair in zip(got, results(), strict=True))


def shards(form):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    fp8bridge.patch()
    x = data(5, 256, dtype=BF16)
    for rows in (64, 33, 1):  # upstream leaves odd widths in float for dynamic activations, so they are cut afterwards
        model, whole = make(form, 256, 64), make(form, 256, 64)
        for layer in (model[0], whole[0]):
            layer.weight, layer.bias = nn.Parameter(layer.weight[:rows].clone(), requires_grad=False), None
        shard(model, reshard_after_forward=True)
        with torch.no_grad():
            assert all(torch.equal(model(x), whole(x)) for _ in range(2))
        assert held_bytes(model[0].weight) <= 1.1 * 256 * -(-rows // 2)
        assert torch.equal(values(model[0].weight), whole[0].weight.dequantize())

    weight = make(form, 256, 64, seed=dist.get_rank())[0].weight
    for dim in (0, 1):
        spread = distribute_tensor(weight, mesh(), [Shard(dim)])._local_tensor
        assert is_fp8(spread) and torch.equal(spread, make(form, 256, 64)[0].weight.chunk(2, dim)[dist.get_rank()])

    folder = [tempfile.TemporaryDirectory()]
    dist.broadcast_object_list(path := [folder[0].name])
    dcp.save(shard(make(form, 256, 64)).state_dict(), checkpoint_id=path[0])
    targets = [shard(make(form, 256, 64, seed=1)), make(form, 256, 64, seed=1)]
    for target in targets if form[0] in LOADABLE_KINDS else ():
        dcp.load(target.state_dict(), checkpoint_id=path[0])
        assert error(values(target[0].weight), make(form, 256, 64)[0].weight.dequantize()) < 0.05
    dist.barrier()

    for cast_inputs in (False, True):
        model = make(form, 256, 64)
        policy = MixedPrecisionPolicy(param_dtype=torch.float8_e4m3fn, cast_forward_inputs=cast_inputs)
        fully_shard(model, mesh=mesh(), ignored_params={model[0].bias}, mp_policy=policy)
        if cast_inputs:
            with pytest.raises(fp8bridge.Error, match="cast_forward_inputs=False"):
                model(x)
        else:
            assert torch.equal(model(x), make(form, 256, 64)(x))


@needs_cpu_fsdp
@forms
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_sharding(two, form):
    two.run(shards, form)
