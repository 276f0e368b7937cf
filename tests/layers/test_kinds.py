"""Stored embeddings and convolutions, against a twin that holds their dequantized weights."""

import copy
from unittest import mock

import pytest
import torch
from ranks import mesh, values
from sharded_checks import gathered_bytes
from support import FP8_OUTPUT, STORED, data, error, forward_backward, held_bytes, label, llama, tokens, unet, unet_loss
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8bridge
from fp8bridge import kernels
from fp8bridge.tensor.wrappers import is_fp8

LAYERS = {
    "embedding": lambda: (nn.Embedding(131, 48, padding_idx=0), tokens(2, 9)),
    "conv1d": lambda: (nn.Conv1d(16, 9, 3, stride=2), data(2, 16, 11)),
    "conv2d": lambda: (nn.Conv2d(8, 16, 3, padding=1, padding_mode="reflect"), data(2, 8, 5, 6)),
    "grouped": lambda: (nn.Conv2d(24, 9, (3, 2), padding="same", groups=3, bias=False), data(2, 24, 5, 6)),
    "conv3d": lambda: (nn.Conv3d(8, 1, 2), data(2, 8, 3, 4, 5)),
    "transposed": lambda: (nn.ConvTranspose2d(7, 8, 3), data(2, 7, 4, 4)),
}
layers = pytest.mark.parametrize("name", LAYERS)


def is_convolution(name, module):
    return isinstance(module, nn.Conv2d)


def build(name, seed=0):
    torch.manual_seed(seed)
    layer, x = LAYERS[name]()
    return nn.Sequential(layer), x


def store(model, **options):
    return fp8bridge.prepare(model, **{"mode": "inference", "include": "0"} | options)


def twin_of(model, floats):
    floats.load_state_dict(model.state_dict())
    return floats


@layers
def test_a_layer_equals_its_twin(name, device):
    reference, x = (each.to(device) for each in build(name))
    model = store(copy.deepcopy(reference))
    twin, weight = twin_of(model, copy.deepcopy(reference)), model[0].weight
    assert torch.equal(model(x), twin(x)) and 0.005 < error(model(x), reference(x)) < FP8_OUTPUT
    assert held_bytes(weight) == weight.numel() + 4 * len(weight) == fp8bridge.report(model).layers[0].bytes
    assert torch.equal(copy.deepcopy(model)(x), twin(x))
    if x.is_floating_point():
        got, want = forward_backward(model, x), forward_backward(twin, x)
        assert all(error(got[key], want[key]) < 1e-6 for key in got) and "0.weight" not in got
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(model(x), twin(x))
    model.requires_grad_()
    with pytest.raises(fp8bridge.Error, match="cannot be trained"):
        model(x).sum().backward()


def test_a_convolution_saves_no_float_copy_and_moves_to_channels_last():
    model, x = build("conv2d")
    want, saved = store(model)(x), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each)
    with hooks, torch.autocast("cpu", torch.bfloat16):
        earlier = model(x.requires_grad_())
    assert [is_fp8(each) for each in saved if each.shape == model[0].weight.shape] == [True]
    model.to(memory_format=torch.channels_last)
    assert is_fp8(model[0].weight) and model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert error(model(x), want) < 1e-6 and error(earlier, want) < 0.01


def test_a_lookup_decodes_only_its_rows():
    model, ids = build("embedding")
    store(model)
    with mock.patch.object(kernels, "dequantize", wraps=kernels.dequantize) as decode:
        model(ids)
    assert [call.args[0].codes.shape for call in decode.call_args_list] == [(ids.numel(), 48)]
    assert "only its rows" in fp8bridge.report(model).layers[0].kernel


@pytest.mark.parametrize("name", ["embedding", "conv2d"])
def test_they_compile(name):
    model, x = build(name)
    torch.compiler.reset()
    assert torch.equal(torch.compile(store(model), backend="aot_eager", fullgraph=True)(x), model(x))


@pytest.mark.expects_warning("of the weights are in FP8")
def test_a_pattern_takes_them_only_if_it_matches_no_linear_layer():
    def converted(include, **options):
        model = nn.ModuleDict({"embed": nn.Embedding(9, 8), "part": nn.Sequential(nn.Conv1d(8, 8, 1), nn.Linear(8, 8))})
        return fp8bridge.report(store(model, include=include, **options)).converted

    assert converted(None) == converted("*") == converted("part") == converted(lambda *_: True) == ["part.1"]
    assert converted(["*", "embed"]) == ["embed", "part.1"] and converted("*.0") == ["part.0", "part.1"]
    assert converted("embed", skip="embed") == ["part.1"]
    with pytest.raises(fp8bridge.Error, match="embedding, which is converted only with mode='inference'"):
        converted("embed", mode="train")
    with pytest.raises(fp8bridge.Error, match="max_norm rewrites its weight"):
        store(nn.Sequential(nn.Embedding(9, 8, max_norm=1)))


@pytest.mark.parametrize("options", [STORED[3], STORED[6], STORED[1] | {"backend": "modelopt"}], ids=label)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_beside_any_backend_and_recipe_they_are_weight_only(options, tmp_path):
    def prepared(seed):
        return fp8bridge.prepare(unet(seed), include=is_convolution, **options)

    model, other = prepared(0), prepared(1)
    report = fp8bridge.report(model)
    schemes = {(len(each.shape), each.backend, each.recipe) for each in report.layers}
    assert schemes == {(4, "native", "weight_only"), (2, options["backend"], options["recipe"])}
    assert fp8bridge.report(fp8bridge.prepare(fp8bridge.prepare(model), include=is_convolution, **options)) == report
    fp8bridge.save(model, tmp_path)
    fp8bridge.load(other, tmp_path)
    assert unet_loss(other) == unet_loss(model)


def test_a_unet_is_nearly_all_fp8_and_equals_its_twin():
    model = store(unet(), include=is_convolution)
    inputs = (data(2, 4, 8, 8), torch.tensor([1, 5]), data(2, 7, 32))
    assert fp8bridge.report(model).share == 1
    assert sum(each.numel() for each in model.parameters() if is_fp8(each)) > 0.95 * model.num_parameters()
    assert error(model(*inputs).sample, twin_of(model, unet(1))(*inputs).sample) < 1e-5
    assert {layer.snr_db > 20 for layer in fp8bridge.compare(model, unet(), inputs).layers} == {True}


def test_an_included_embedding_takes_its_tied_head_along(tmp_path):
    model = store(llama(), include="*.embed_tokens", recipe="rowwise")
    assert model.lm_head.weight is model.model.embed_tokens.weight and fp8bridge.report(model).share == 1
    errors = {layer.name: layer.snr_db for layer in fp8bridge.compare(model, llama(), tokens(2, 9)).layers}
    assert 25 < errors["model.embed_tokens"] < 40
    skipped = fp8bridge.report(store(llama(), include="*.embed_tokens", skip="lm_head")).skipped
    assert skipped["model.embed_tokens"] == "tied to lm_head, which stays float"


def under_fsdp(name, folder):
    from safetensors.torch import save_file

    whole, x = store(build(name)[0]), build(name)[1]
    rows, columns = -(-len(whole[0].weight) // mesh().size()), whole[0].weight[0].numel()
    orders = (
        store(build(name)[0], mesh=mesh()),
        store(fully_shard(build(name)[0], mesh=mesh(), reshard_after_forward=True)),
        fully_shard(store(build(name)[0]), mesh=mesh(), reshard_after_forward=True),
    )
    for model in orders:
        with gathered_bytes() as sent, torch.no_grad():
            assert all(torch.equal(model(x), whole(x)) for _ in range(2))
        bias = getattr(model[0], "bias", None)
        assert sent == [rows * (columns + 4) + (0 if bias is None else 4 * -(-len(bias) // mesh().size()))] * 2
        assert held_bytes(model[0].weight) <= rows * (columns + 4)
        assert torch.equal(values(model[0].weight), whole[0].weight.dequantize())
        if x.is_floating_point():
            assert torch.equal(forward_backward(model, x)["input"], forward_backward(whole, x)["input"])
    fp8bridge.save(orders[0], folder / "checkpoint")
    save_file(build(name)[0].state_dict(), floats := folder / f"{mesh().get_rank()}.safetensors")
    for path in (folder / "checkpoint", floats):
        fp8bridge.load(target := store(build(name, 1)[0].to("meta"), mesh=mesh()), path)
        assert torch.equal(target(x), whole(x))


@layers
def test_under_fsdp_and_through_checkpoints(two, three, name, tmp_path):
    for ranks in (two, three):
        ranks.run(under_fsdp, name, tmp_path)
    model, x = build(name, 1)
    fp8bridge.load(store(model), tmp_path / "checkpoint")
    assert torch.equal(model(x), store(build(name)[0])(x))


def under_tp():
    whole, ids = store(build("embedding")[0]), tokens(2, 9)
    for style in ("embedding_rowwise", "embedding_colwise"):
        model = store(build("embedding")[0], mesh=mesh(tp=2), tp_plan={"0": style})
        assert torch.equal(model(ids), whole(ids)) and held_bytes(model[0].weight) < 0.7 * 131 * 48


def test_an_embedding_under_tensor_parallelism(two):
    two.run(under_tp)
