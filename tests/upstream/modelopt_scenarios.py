"""What users' scripts do with ModelOpt, and the failure that each patch cures. test_patches.py runs them."""

import contextlib
import copy
import io
import warnings

import fresh_python
import pytest
import torch
import torch.distributed as dist
from ranks import mesh, values
from scripts import cures, shard
from support import data, error, forward_backward, held_bytes, mlp

import fp8bridge
from fp8bridge import patches

X = data(16, 32)
WITHOUT_FSDP2 = [
    f"modelopt-{name}"
    for name in ("parallel-state", "amax-sync", "fsdp1-attributes", "sharded-masks", "sharded-amax", "tp-styles")
]


def quantize(model, calibrate=lambda model: model(X), **changes):
    import modelopt.torch.quantization as mtq

    return mtq.quantize(model, copy.deepcopy(mtq.FP8_DEFAULT_CFG) | changes, calibrate)


def sparsify(model):
    import modelopt.torch.sparsity as mts

    return mts.sparsify(model, "sparse_magnitude")


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, **{"device_id": torch.device("cpu")} | options)


def split(model):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(model, mesh(tp=2), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def attention_function():
    import modelopt.torch.quantization  # noqa: F401

    return next(each for each in torch.autograd.Function.__subclasses__() if each.__name__ == "FP8SDPA")


@contextlib.contextmanager
def without_warning(text):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    found = [str(each.message) for each in seen if text in str(each.message)]
    assert not found, found[0]


@cures("modelopt-jit-script")
def importing():
    line = "import fp8bridge.auto;" * ("modelopt-jit-script" in patches._wanted)
    if hasattr(torch.jit, "script"):
        assert torch.jit.script is torch.jit._script.script
    else:
        script = f"{line}import torch, modelopt.torch.quantization; assert not hasattr(torch.jit, 'script')"
        result = fresh_python.run(script)
        assert result.returncode == 0, result.stderr


@cures("modelopt-attention-backward", needs="diffusers")
def attention_gradients():
    inputs = [data(1, 2, 3, 4, seed=seed, dtype=torch.float64).requires_grad_() for seed in range(3)]
    bias = data(3, 3, dtype=torch.float64).requires_grad_()
    for options in ((), (bias,), (bias.detach() > -1, 0.0, False, 0.3), (None, 0.0, True), (None, 0.4, True, 2.0)):

        def attention(*args):
            torch.manual_seed(0)  # the same dropout at every call
            return attention_function().apply(*args)

        assert torch.autograd.gradcheck(attention, (*inputs, *options))
        got, names = attention(*inputs, *options), ("attn_mask", "dropout_p", "is_causal", "scale")
        torch.manual_seed(0)
        want = torch.nn.functional.scaled_dot_product_attention(*inputs, **dict(zip(names, options, strict=False)))
        assert torch.equal(got, want)


@cures("modelopt-parallel-state", ranks="two")
def amax_of_all_ranks():
    with without_warning("no parallel_state"):
        model = quantize(mlp(32, 32), lambda model: model(X * (1 + dist.get_rank())))
    assert model[0].input_quantizer.amax == 2 * X.abs().max()


@cures("modelopt-amax-sync", ranks="two")
def amax_on_another_device_than_the_group():
    """Like NCCL, this group takes only CUDA tensors. Without a GPU, the amax gets as far as its move to one."""
    from modelopt.torch.quantization.nn import TensorQuantizer

    if "_collective_device" in TensorQuantizer.sync_amax_across_distributed_group.__code__.co_names:
        return amax_of_all_ranks()
    from modelopt.torch.utils.distributed import DistributedProcessGroup

    quantizer, group = quantize(mlp(32, 32))[0].input_quantizer, dist.new_group(backend="cuda:gloo")
    quantizer._amax.fill_(dist.get_rank() + 1)
    no_gpu = pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA")
    with contextlib.nullcontext() if torch.cuda.is_available() else no_gpu, without_warning("Failed to synchronize"):
        quantizer.sync_amax_across_distributed_group(DistributedProcessGroup(group))
    assert quantizer.amax == (dist.get_world_size() if torch.cuda.is_available() else dist.get_rank() + 1)
    amax_of_all_ranks()


@cures("modelopt-amax-copy")
def straight_through_gradient():
    quantizer, x = quantize(mlp(32, 32))[0].input_quantizer, (2 * X).requires_grad_()
    quantizer._pass_through_bwd = False
    torch.set_warn_always(True)
    try:
        with without_warning("To copy construct"):
            quantizer(x).sum().backward()
    finally:
        torch.set_warn_always(False)
    assert torch.equal(x.grad, (x.abs() <= X.abs().max()).float())


@cures("modelopt-fp8-cast", "NaN")
def rounding_without_the_extension():
    from modelopt.torch.quantization import tensor_quant

    x = data(3, 4, 5)
    for amax in (torch.tensor(2.0), x.abs().amax((0, 2), keepdim=True), x.abs().amax(2, keepdim=True)):
        want = (x * (448 / amax)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * amax / 448
        assert error(tensor_quant.scaled_e4m3_impl(x, amax), want) < 1e-6, "NaN"


@cures("modelopt-mx-cast", "Torch not compiled with CUDA enabled")
def rounding_to_mxfp8_without_the_extension():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.nn import TensorQuantizer

    if not hasattr(mtq, "MXFP8_DEFAULT_CFG"):
        pytest.skip("this ModelOpt has no MXFP8")
    blocks = {-1: 32, "type": "dynamic", "scale_bits": (8, 0)}
    x = data(2, 3, 64).requires_grad_()
    out = TensorQuantizer(QuantizerAttributeConfig(num_bits=(4, 3), block_sizes=blocks))(x)
    groups = x.detach().view(-1, 32)
    scale = 2 ** (groups.abs().amax(1, keepdim=True) / 448).log2().ceil()
    assert torch.equal(out.view(-1, 32), (groups / scale).to(torch.float8_e4m3fn).float() * scale)
    assert torch.equal(torch.autograd.grad(out, x, x)[0], x)


@cures("modelopt-amax-loading")
def loading_into_an_uncalibrated_model():
    source, target = quantize(mlp(32, 64, 32)), quantize(mlp(32, 64, 32, seed=1), None)
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(X / 2), source(X / 2))


@cures("modelopt-float8-amax")
def amax_of_fp8_values():
    from modelopt.torch.quantization.utils import reduce_amax

    codes = X.to(torch.float8_e4m3fn)
    assert torch.equal(reduce_amax(codes, axis=1).flatten(), codes.float().abs().amax(1))
    assert reduce_amax(codes) == codes.float().abs().max()


@cures("modelopt-compressed")
def copying_and_casting_a_compressed_model():
    import modelopt.torch.quantization as mtq

    if hasattr(mtq, "compress"):
        mtq.compress(model := quantize(mlp(32, 64, 32)))
        want, other = model(X), copy.deepcopy(model).bfloat16()
        assert torch.equal(model(X), want) and error(other(X.bfloat16()), want) < 0.05
        assert other[0]._parameters["weight"].element_size() == 1


@cures("modelopt-fsdp1-attributes", "unmasked|no attribute", ranks="two")
def converting_a_wrapped_model():
    for convert in (quantize, sparsify):
        model = fsdp1(convert(mlp(32, 64, 32)), use_orig_params=True).float()
        whole = convert(mlp(32, 64, 32))
        for each in (model, whole):
            each(X).sum().backward()
            torch.optim.SGD(each.parameters(), 0.01).step()
        assert error(model(X), whole(X)) < 1e-5, "unmasked, or not quantized"


@cures("modelopt-tp-styles", ranks="two")
def tensor_parallel_afterwards():
    for convert in (quantize, sparsify):
        got, want = (forward_backward(each, X) for each in (split(convert(mlp(32, 64, 32))), convert(mlp(32, 64, 32))))
        assert all(error(values(got[name]), want[name]) < 1e-5 for name in want)


@cures("modelopt-sharded-amax", "scaled by shard|sharding strategy", ranks="two")  # older versions fail sooner
def dynamic_scales_under_tensor_parallel():
    sharded, whole = (quantize(mlp(32, 64, 32), None, algorithm=None) for _ in range(2))
    assert error(split(sharded)(X), whole(X)) < 1e-5, "scaled by shard"


@cures("modelopt-sharded-masks", ranks="two")
def masks_under_fsdp():
    assert "Linear" in repr(model := fsdp1(sparsify(mlp(32, 64, 32)), use_orig_params=True))
    assert torch.equal(model(X), sparsify(mlp(32, 64, 32))(X))
    assert held_bytes(split(sparsify(mlp(32, 64, 32)))[0]._weight_mask) == 32 * 64 / 2, "whole mask"


@cures("modelopt-sharded-search", ranks="two")
def pruning_a_sharded_model():
    for sharded in (shard(mlp(32, 64, 32)), split(mlp(32, 64, 32))):
        assert error(sparsify(sharded)(X), sparsify(mlp(32, 64, 32))(X)) < 1e-6


@cures("modelopt-sparse-after-fp8", "pruned nothing")
def pruning_after_fp8():
    model = quantize(mlp(32, 64, 32))
    try:
        sparsify(model)
    except AssertionError as refusal:  # older versions refuse that order, clearly
        assert "Cannot add sparse_magnitude after quantize" in str(refusal)
        return
    assert (model[0].weight == 0).float().mean() == 0.5, "pruned nothing"
    assert torch.equal(model[:1](X), quantize(sparsify(mlp(32, 64, 32)))[:1](X))


@cures("modelopt-sharded-files", "DID NOT RAISE", ranks="two")
def saving_and_restoring_sharded_models():
    import modelopt.torch.opt as mto

    for sharded in (shard, split, fsdp1):
        with pytest.raises(fp8bridge.Error, match=r"only this rank's shards.*fp8bridge\.save"):
            mto.save(sharded(sparsify(mlp(32, 64, 32))), io.BytesIO())
    mto.save(source := sparsify(mlp(32, 64, 32)), file := io.BytesIO())
    for sharded in (shard, split):
        file.seek(0)
        assert error(mto.restore(sharded(mlp(32, 64, 32, seed=1)), file)(X), source(X)) < 1e-6
