"""Saving, loading and exporting a model whose weights an offloading hook keeps."""

import copy
import gc

import accelerate
import pytest
import torch
from expert_checks import moe
from published_files import logits, pretrained
from support import data, error, flux, flux_inputs, flux_loss, llama, tokens

import fp8bridge

CPU = torch.device("cpu")
REST = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")


def hooked_whole(model, folder):
    hook = accelerate.hooks.AlignDevicesHook(CPU, offload=True, place_submodules=True)
    accelerate.hooks.add_hook_to_module(model, hook)


def dispatched(places):
    return lambda model, folder: accelerate.dispatch_model(model, REST | places, main_device="cpu", offload_dir=folder)


def in_groups(**options):
    def offload(model, folder):
        on_disk = {"offload_to_disk_path": str(folder)} if options.get("disk") else {}
        model.enable_group_offload(CPU, offload_type=options["level"], num_blocks_per_group=1, **on_disk)

    return offload


BY_ACCELERATE = {
    "cpu": lambda model, folder: accelerate.cpu_offload(model, CPU, offload_buffers=True),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "model": lambda model, folder: accelerate.cpu_offload_with_hook(model, CPU),
    "one hook": hooked_whole,
    "layers on disk": dispatched({"model.layers": "disk"}),
    "head on disk": dispatched({"model.layers": "disk", "lm_head": "disk"}),
}
BY_DIFFUSERS = {
    f"{level}{' on disk' * disk}": in_groups(level=level, disk=disk)
    for level in ("block_level", "leaf_level")
    for disk in (False, True)
}
WAYS = BY_ACCELERATE | BY_DIFFUSERS


def untied(seed):
    return llama(seed, tie_word_embeddings=False)


CASES = [(untied if way == "one hook" else llama, way) for way in BY_ACCELERATE] + [
    (moe, "disk"),
    (flux, "cpu"),
    *((flux, way) for way in BY_DIFFUSERS),
]


@torch.no_grad()
def output(model):
    return logits(model) if hasattr(model, "lm_head") else flux_loss(model, 0)


def placeholders(model):
    return [name for name, each in model.named_parameters(remove_duplicate=False) if each.is_meta]


@pytest.mark.parametrize(("build", "way"), CASES)
def test_an_offloaded_reference_gives_the_same_comparison(tmp_path, build, way):
    model, reference = fp8bridge.prepare(build(seed=0), mode="inference"), build(seed=0)
    batch = flux_inputs(0) if build is flux else tokens(2, 8)
    want = fp8bridge.compare(model, reference, batch)
    WAYS[way](reference, tmp_path)
    output(reference)
    offloaded = placeholders(reference)
    got = fp8bridge.compare(model, reference, batch)
    assert got == want and placeholders(reference) == offloaded
    budget = 0.8 * want.output_error
    assert got.skip_for(max_error=budget) == fp8bridge.compare(model, build(seed=0), batch).skip_for(max_error=budget)
    if offloaded:
        with pytest.raises(fp8bridge.Error, match="some are offloaded"):
            fp8bridge.compare(model, reference, batch, speed=True)


@pytest.mark.parametrize("options", [{"mode": "inference"}, {"mode": "inference", "backend": "torchao"}, {}], ids=str)
@pytest.mark.parametrize(("build", "way"), CASES)
@pytest.mark.expects_warning("will have the recipe", "diffusers cannot load an export", "has no tokenizer")
@pytest.mark.pairwise(quick=4)
def test_save_load_and_export(tmp_path, build, way, options):
    def prepared(seed):
        return fp8bridge.prepare(build(seed=seed).eval(), **options)

    model, old, new = prepared(0), prepared(0), prepared(1)
    WAYS[way](model, tmp_path / "disk")
    assert torch.equal(output(model), output(old))
    offloaded = placeholders(model)

    fp8bridge.save(model, tmp_path / "old")
    fp8bridge.load(fresh := prepared(2), tmp_path / "old")
    assert torch.equal(output(fresh), output(old))
    got, want = (dict(fp8bridge.export_tensors(each)) for each in (model, old))
    assert got.keys() == want.keys() and all(got[key].float().equal(want[key].float()) for key in want)

    twin = copy.deepcopy(model if way in BY_ACCELERATE else old)  # diffusers' groups cannot be copied
    fp8bridge.save(new, tmp_path / "new")
    fp8bridge.load(model, tmp_path / "new")
    assert placeholders(model) == offloaded
    assert all(torch.equal(output(model), output(new)) for _ in range(2))
    assert torch.equal(output(twin), output(old)), "a copy has weights of its own"

    model.save_pretrained(tmp_path / "saved") if options else fp8bridge.export(model, tmp_path / "saved")
    new.save_pretrained(tmp_path / "wanted") if options else fp8bridge.export(new, tmp_path / "wanted")
    back = [fp8bridge.prepare(build(seed=2).eval(), mode="inference") for _ in range(2)]
    for each, name in zip(back, ("saved", "wanted"), strict=True):
        fp8bridge.load(each, tmp_path / name)
    assert torch.equal(*map(output, back))

    with pytest.raises(fp8bridge.Error, match="does not exist"):
        fp8bridge.load(model, tmp_path / "absent")
    fp8bridge.save(torch.nn.Linear(2, 2), tmp_path / "other")
    with pytest.raises(fp8bridge.Error, match="another"):
        fp8bridge.load(model, tmp_path / "other")
    assert placeholders(model) == offloaded and torch.equal(output(model), output(new))


@pytest.mark.parametrize(("build", "way"), [(llama, "cpu"), (llama, "disk"), (flux, "block_level on disk")])
def test_a_file_with_other_scales_and_a_float_layer(tmp_path, build, way):
    source = fp8bridge.prepare(
        build(seed=1), mode="inference", recipe="tensorwise", skip=["*.o_proj", "proj_out"][build is flux]
    )
    source.save_pretrained(tmp_path / "file")
    model, want = (fp8bridge.prepare(build().eval(), mode="inference") for _ in range(2))
    WAYS[way](model, tmp_path / "disk")
    for each in (model, want):
        fp8bridge.load(each, tmp_path / "file")
    assert all(torch.equal(output(model), output(want)) for _ in range(2))
    assert fp8bridge.report(model).skipped == fp8bridge.report(want).skipped
    assert torch.equal(output(model.dequantize()), output(want.dequantize()))


def test_a_load_leaves_the_published_file_that_the_model_was_offloaded_to(tmp_path):
    llama().save_pretrained(tmp_path / "source")
    before = (tmp_path / "source" / "model.safetensors").read_bytes()
    model = pretrained(tmp_path / "source", device_map=REST | {"model.layers": "disk"})
    fp8bridge.save(llama(1), tmp_path / "new")
    fp8bridge.load(model, tmp_path / "new")
    assert torch.equal(logits(model), logits(llama(1)))
    assert (tmp_path / "source" / "model.safetensors").read_bytes() == before


def test_loads_leave_no_files_in_the_offload_folder(tmp_path):
    model = fp8bridge.prepare(flux(), mode="inference")
    WAYS["block_level on disk"](model, tmp_path / "disk")
    fp8bridge.save(model, tmp_path / "saved")
    files = {each: each.read_bytes() for each in (tmp_path / "disk").iterdir()}
    for _ in range(3):
        fp8bridge.load(model, tmp_path / "saved")
    assert len(list((tmp_path / "disk").iterdir())) == 2 * len(files)
    del model
    gc.collect()
    assert {each: each.read_bytes() for each in (tmp_path / "disk").iterdir()} == files


def test_a_merge_reaches_the_file_of_a_block_that_is_offloaded_to_disk(tmp_path):
    from diffusers.hooks import apply_group_offloading
    from peft import LoraConfig, inject_adapter_in_model

    models = []
    for _ in range(2):
        model = fp8bridge.prepare(llama(tie_word_embeddings=False), mode="inference").eval()
        torch.manual_seed(0)
        models.append(inject_adapter_in_model(LoraConfig(target_modules=["o_proj"], init_lora_weights=False), model))
    options = {"num_blocks_per_group": 1, "offload_to_disk_path": str(tmp_path)}
    apply_group_offloading(models[1].model, torch.device("cpu"), **options)
    for model in models:
        for layer in model.model.layers:
            layer.self_attn.o_proj.merge()
    assert torch.equal(models[1](tokens(2, 5)).logits, models[0](tokens(2, 5)).logits)


def test_quantize_refuses_float_copies_before_it_changes_a_layer(tmp_path):
    from diffusers.hooks import apply_group_offloading
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    fp8bridge.patch()
    apply_group_offloading(
        model := llama(), torch.device("cpu"), offload_type="leaf_level", offload_to_disk_path=str(tmp_path)
    )
    with pytest.raises(fp8bridge.Error, match="Group offloading"):
        quantize_(model, Float8WeightOnlyConfig())
    assert all(type(each) is torch.nn.Parameter for each in model.parameters())


@torch.no_grad()
@pytest.mark.parametrize("skip", [None, "*.to_v"], ids=["fp8", "float"])
@pytest.mark.parametrize("way", ["disk", *(each for each in BY_DIFFUSERS if "disk" in each)])
def test_a_fused_lora_stays_in_a_model_on_disk(tmp_path, way, skip):
    def outputs(offload):
        model, layer = fp8bridge.prepare(flux().eval(), mode="inference", skip=skip), "transformer_blocks.0.attn.to_v"
        width = model.get_submodule(layer).in_features
        lora = {f"{layer}.lora_A.weight": data(8, width) * 0.3, f"{layer}.lora_B.weight": data(width, 8) * 0.3}
        steps = [lambda: offload(model, tmp_path), lambda: model.load_lora_adapter(lora, prefix=None)]
        steps = steps[::-1] if way == "disk" else steps  # diffusers takes Accelerate's hooks off for a LoRA
        for step in (*steps, model.fuse_lora, model.unload_lora):
            step()
            yield model(*flux_inputs(0)).sample

    on_disk, in_memory = outputs((BY_ACCELERATE | BY_DIFFUSERS)[way]), outputs(lambda *unused: None)
    assert all(error(got, want) < 1e-5 for got, want in zip(on_disk, in_memory, strict=True))
