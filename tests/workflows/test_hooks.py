"""Offloading and layerwise casting, before and after `prepare`."""

import copy

import accelerate
import pytest
import torch
from diffusers.training_utils import EMAModel
from expert_checks import moe
from published_files import logits, pretrained
from ranks import values
from support import TRAINED, error, flux, flux_loss, label, llama, tokens

import fp8bridge
from fp8bridge.tensor.wrappers import is_fp8

CPU = torch.device("cpu")


@pytest.mark.parametrize("backend", ["native", "torchao"])
@pytest.mark.parametrize("build", [llama, moe])
@pytest.mark.parametrize("on_disk", [["model.layers"], ["model.layers", "model.embed_tokens", "lm_head"]], ids=len)
def test_prepare_stores_what_a_device_map_has_offloaded(tmp_path, build, backend, on_disk):
    build().save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu") | dict.fromkeys(
        on_disk, "disk"
    )
    model = pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    want = fp8bridge.prepare(build().eval(), backend, mode="inference")
    fp8bridge.prepare(model, backend, mode="inference")
    assert all(torch.equal(logits(model), logits(want)) for _ in range(2))
    assert fp8bridge.report(model).converted == fp8bridge.report(want).converted
    assert len(list((tmp_path / "disk").glob("*.fp8"))) == sum(map(is_fp8, want.parameters()))


def test_offloading_to_the_float_file_itself_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    model = pretrained(
        tmp_path,
        device_map={
            "model.layers": "disk",
            "model.norm": "cpu",
            "model.embed_tokens": "cpu",
            "model.rotary_emb": "cpu",
            "lm_head": "cpu",
        },
    )
    with pytest.raises(fp8bridge.Error, match="offload_folder"):
        fp8bridge.prepare(model, mode="inference")
    assert torch.equal(logits(model), logits(llama()))


@pytest.mark.parametrize("options", TRAINED, ids=label)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
@pytest.mark.pairwise(quick=3)
def test_training_under_accelerates_hooks_and_after_their_removal(options):
    hooked = accelerate.dispatch_model(llama(), {"model.layers.0.mlp.up_proj": "cpu", "": "cpu"}, force_hooks=True)
    model, want = (fp8bridge.prepare(each, **options) for each in (hooked, llama()))
    for each in (model, want):
        each(tokens(2, 9), labels=tokens(2, 9)).loss.backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), want.parameters(), strict=True))
    assert torch.equal(logits(copy.deepcopy(model)), logits(want))
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(logits(model), logits(want))


WAYS = {
    "sequential": lambda model, folder: accelerate.cpu_offload(model, CPU),
    "model": lambda model, folder: accelerate.cpu_offload_with_hook(model, CPU),
    "blocks": lambda model, folder: model.enable_group_offload(CPU, num_blocks_per_group=1),
    "leaves": lambda model, folder: model.enable_group_offload(CPU, offload_type="leaf_level"),
    "disk": lambda model, folder: model.enable_group_offload(CPU, num_blocks_per_group=1, offload_to_disk_path=folder),
}


@pytest.mark.parametrize("offload_first", [False, True])
@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_diffusers_offloading(tmp_path, way, offload_first):
    model, want = flux(), flux_loss(fp8bridge.prepare(flux(), mode="inference"), 0)
    if offload_first:
        WAYS[way](model, str(tmp_path))
    if (way, offload_first) == ("disk", True):
        with pytest.raises(fp8bridge.Error, match="prepare before"):
            fp8bridge.prepare(model, mode="inference")
        return
    fp8bridge.prepare(model, mode="inference")
    if not offload_first:
        WAYS[way](model, str(tmp_path))
    model.compile_repeated_blocks(backend="eager") if way == "blocks" else None
    assert all(error(flux_loss(model, 0), want) < 1e-6 for _ in range(2)) and not fp8bridge.report(model).skipped


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"record_stream": True}, {"low_cpu_mem_usage": True}], ids=str)
@torch.no_grad()
def test_group_offloading_with_pinned_weights_and_a_stream(options):
    model, device = fp8bridge.prepare(flux(), mode="inference"), torch.device("cuda")
    with device:
        inputs = [torch.randn(*shape) for shape in ((2, 6, 16), (2, 5, 32), (2, 32), (2,), (6, 3), (5, 3))]
    want = copy.deepcopy(model).to(device)(*inputs).sample
    model.enable_group_offload(device, num_blocks_per_group=1, use_stream=True, **options)
    assert all(error(model(*inputs).sample, want) < 1e-5 for _ in range(3))
    assert model.transformer_blocks[0].attn.to_q.weight.codes.is_cpu


@pytest.mark.parametrize("way", ["casting before", "casting after", "raw"])
@torch.no_grad()
def test_weights_that_rest_in_float8(way):
    model = fp8bridge.prepare(flux(), mode="inference") if way == "casting after" else flux()
    if way == "raw":
        model.to(torch.float8_e4m3fn).proj_out.float()
    else:
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    twin = flux()
    twin.load_state_dict({name: values(each.float()) for name, each in model.state_dict().items()})
    fp8bridge.prepare(model)
    assert error(flux_loss(model, 0), flux_loss(twin, 0)) < 1e-5 and is_fp8(
        model.transformer_blocks[0].attn.to_q.weight
    )


@pytest.mark.parametrize("foreach", [False, True])
def test_an_ema_of_a_stored_model(foreach):
    model = fp8bridge.prepare(flux(), mode="inference")
    ema, before = EMAModel(model.parameters(), 0.5, min_decay=0.5, foreach=foreach), flux_loss(model, 0)
    codes = model.proj_out.weight.codes.clone()
    for _ in range(2):
        model.proj_out.bias.data += 1
        ema.step(model.parameters())
    ema.store(model.parameters())
    ema.copy_to(model.parameters())
    assert error(model.proj_out.bias, flux().proj_out.bias + 1.5) < 1e-6
    ema.restore(model.parameters())
    model.proj_out.bias.data -= 2
    assert torch.equal(model.proj_out.weight.codes, codes) and error(flux_loss(model, 0), before) < 1e-5
