"""A static input scale travels with its weight, and ends when the model's weights change."""

import copy
import io
import itertools
import pickle
import random
import warnings

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from ranks import mesh, values
from support import data, error, llama, tokens
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import fp8bridge
from fp8bridge import Fp8Config, Fp8Warning

pytestmark = pytest.mark.expects_warning("has no tokenizer")
IDS = tokens(4, 32)
TENSORWISE = {"mode": "inference", "recipe": "tensorwise"}


def stored(backend="native", floats=None, **options):
    return fp8bridge.prepare(copy.deepcopy(floats or llama()).eval(), backend, **TENSORWISE, **options)


def calibrated(backend="native", floats=None, **options):
    return stored(backend, floats, calibration=[IDS], **options)


@torch.no_grad()
def logits(model):
    return values(model(IDS).logits)


def kinds(model):
    return {each.scales for each in fp8bridge.report(model).layers}


@torch.no_grad()
def grown(model, factor=3):
    for name, each in model.named_parameters():
        if "v_proj" in name or "up_proj" in name:
            each.mul_(factor)
    return model


def adapted(model, seed=1):
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["v_proj", "up_proj"]))
    torch.manual_seed(seed)
    for name, each in model.named_parameters():
        if "lora_" in name:
            each.data.normal_(std=0.2)
    return model


def by_checkpoint(source, target, folder):
    fp8bridge.save(source, folder)
    fp8bridge.load(target, folder)


def without_stored_weights(source, target, folder):
    fp8bridge.save(source, folder, stored_weights=False)
    fp8bridge.load(target, folder)


def by_dcp_in_place(source, target, folder):
    dcp.save({"model": source.state_dict()}, checkpoint_id=folder)
    dcp.load({"model": target.state_dict()}, checkpoint_id=folder)


def by_dcp_to_torch_save(source, target, folder):
    dcp.save({"model": source.state_dict()}, checkpoint_id=folder)
    dcp_to_torch_save(folder, folder / "whole.pt")
    target.load_state_dict(torch.load(folder / "whole.pt")["model"])


def by_torch_save(source, target, folder):
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def by_data(source, target, folder):
    for new, old in zip(source.parameters(), target.parameters(), strict=True):
        old.data = new.data.clone()


@torch.no_grad()
def by_copy(source, target, folder):
    for new, old in zip(source.parameters(), target.parameters(), strict=True):
        old.data.copy_(new)


WAYS = [by_checkpoint, without_stored_weights, by_dcp_in_place, by_dcp_to_torch_save, by_torch_save, by_data, by_copy]


@pytest.mark.parametrize("had_scales", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_copying_carries_the_scales(tmp_path, way, had_scales):
    floats = llama()
    floats.model.layers[0].input_layernorm.weight.data *= 2
    source, target = calibrated(floats=floats), calibrated() if had_scales else stored()
    logits(target)
    way(source, target, tmp_path)
    assert error(logits(target), logits(source)) < 1e-6 and kinds(target) == {"calibrated"}


def test_a_copy_of_a_weight_keeps_its_scale_when_the_original_is_written_to():
    weight = calibrated().model.layers[0].mlp.up_proj.weight
    view, clone, scale = weight.detach()[:8], weight.clone(), weight.recipe.input_scale
    view.mul_(2)
    assert (weight.recipe.input_scale, clone.recipe.input_scale) == (None, scale) and scale


class OwnAdapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.factor = layer, nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        return self.layer(x) * self.factor


def wrapped(model):
    model.model.layers[0].mlp.up_proj = OwnAdapter(model.model.layers[0].mlp.up_proj)
    return model


@torch.no_grad()
def with_another_norm(model):
    model.model.layers[0].post_attention_layernorm.weight.mul_(3)
    return model


def loaded_with_floats(model):
    model.load_state_dict(grown(llama()).state_dict(), strict=False)
    return model


CHANGES = {
    "write": grown,
    "adapter": adapted,
    "merge": lambda model: adapted(model).merge_and_unload(),
    "own adapter": wrapped,
    "norm": with_another_norm,
    "load": loaded_with_floats,
    "write, then a copy": lambda model: copy.deepcopy(grown(model)),
    "a copy, then a write": lambda model: with_another_norm(copy.deepcopy(model)),
}


def said_by(step):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", Fp8Warning)
        result = step()
    return result, [str(each.message) for each in seen if each.category is Fp8Warning]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("backend", ["native", "modelopt"])
def test_a_change_of_any_weight_makes_the_inputs_dynamic_with_one_warning(backend, change):
    def run():
        model = CHANGES[change](calibrated(backend))
        return logits(model), logits(model), kinds(model)

    (first, second, found), said = said_by(run)
    want = logits(CHANGES[change](stored(backend)))
    assert torch.equal(first, want) and torch.equal(second, want) and found == {"dynamic"}
    assert len(said) == 1 and "calibration=" in said[0]


def switched(model):
    model.add_adapter("other", LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=False))
    return model


@pytest.mark.parametrize(
    "change",
    [lambda model: model.unload(), lambda model: model.set_adapter("other") or model],
    ids=["unload", "switch"],
)
def test_scales_that_were_measured_with_an_adapter_end_with_it(change):
    static, dynamic = (switched(adapted(stored())) for _ in range(2))
    logits(fp8bridge.prepare(static, calibration=[IDS]))
    assert kinds(static) == {"calibrated"}
    with pytest.warns(Fp8Warning, match="adapter of .* has changed"):
        assert torch.equal(logits(change(static)), logits(change(dynamic)))


@pytest.mark.parametrize("change", [with_another_norm, wrapped])
@pytest.mark.parametrize("had_scales", [False, True])
def test_a_change_right_after_a_load_in_place_is_noticed(tmp_path, had_scales, change):
    by_dcp_in_place(calibrated(), model := calibrated() if had_scales else stored(), tmp_path)
    with pytest.warns(Fp8Warning, match="calibration="):
        assert torch.equal(logits(change(model)), logits(change(stored())))


def test_what_leaves_the_values_alone_keeps_the_scales(tmp_path):
    model = calibrated()
    want = logits(model)
    model.load_state_dict(model.state_dict())
    offloaded = accelerate.disk_offload(copy.deepcopy(model), tmp_path, execution_device="cpu")
    for each in (model, pickle.loads(pickle.dumps(model)), offloaded, copy.deepcopy(model).double().float()):
        assert torch.equal(logits(each), want) and kinds(each) == {"calibrated"}
    assert error(logits(model.bfloat16()), want) < 0.1 and kinds(model) == {"calibrated"}


def test_an_offloaded_model_loses_its_stale_scales_too(tmp_path):
    def run(model, folder):
        return logits(wrapped(accelerate.disk_offload(model, folder, execution_device="cpu")))

    with pytest.warns(Fp8Warning, match="calibration="):
        assert torch.equal(run(calibrated(), tmp_path / "static"), run(stored(), tmp_path / "dynamic"))


def test_a_compiled_model_follows_the_scales_that_it_is_given():
    torch.compiler.reset()
    source, target, x = calibrated(floats=grown(llama())), stored(), 4 * data(2, 5, 64)
    compiled = torch.compile(target.model.layers[0].mlp, backend="aot_eager", fullgraph=True)
    compiled(x)
    by_copy(source, target, None)
    assert error(compiled(x), source.model.layers[0].mlp(x)) < 1e-5


def test_modelopts_training_keeps_its_scales_up_to_the_export():
    model = fp8bridge.prepare(llama(), "modelopt", calibration=[IDS])
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert any(key.endswith("input_scale") for key, _ in fp8bridge.export_tensors(model))
    want = logits(model.eval())
    assert error(logits(fp8bridge.prepare(model, mode="inference")), want) < 1e-4 and kinds(model) == {"calibrated"}


def read(folder, **options):
    return type(llama()).from_pretrained(folder, quantization_config=Fp8Config(**options))


@pytest.mark.parametrize("recipe", [None, "tensorwise"])
def test_no_export_has_the_input_or_cache_scales_of_earlier_weights(tmp_path, recipe):
    def scales(model):
        keys = (key.rpartition(".")[2] for key, _ in fp8bridge.export_tensors(model))
        return {key for key in keys if key in ("input_scale", "k_scale", "v_scale")}

    fp8bridge.export(calibrated(), tmp_path / "base", kv_cache=[IDS])
    assert scales(read(tmp_path / "base", recipe=recipe)) == {"input_scale", "k_scale", "v_scale"}
    found, said = said_by(lambda: scales(adapted(read(tmp_path / "base", recipe=recipe)).merge_and_unload()))
    assert found == set() and any("calibration=" in each for each in said) and "kv_cache=" in said[-1]


def test_a_save_over_the_source_brings_no_stale_scale_back(tmp_path):
    fp8bridge.export(calibrated(), tmp_path)
    model = adapted(read(tmp_path)).merge_and_unload()
    with pytest.warns(Fp8Warning, match="calibration="):
        model.save_pretrained(tmp_path)
        assert not any(key.endswith("input_scale") for key, _ in fp8bridge.export_tensors(model))


def after_a_random_sequence(seed, folder):
    """Takes a calibrated model and its float twin through the same steps. Returns the steps."""
    draw, floats, taken = random.Random(seed), llama().eval(), []
    model, is_sharded, has_adapter = calibrated(), False, False
    steps = ("calibrate", "attach", "merge", "load", "copy", "shard", "save", "export")
    for index, step in enumerate(draw.choices(steps, k=8)):
        path = folder / f"{seed}-{index}-{0 if is_sharded else dist.get_rank()}"
        if step == "calibrate":
            fp8bridge.prepare(model, calibration=[IDS])
        elif step == "attach" and not has_adapter:
            model, floats, has_adapter = adapted(model, index), adapted(floats, index), True
        elif step == "merge" and has_adapter and not is_sharded:
            model, floats, has_adapter = model.merge_and_unload(), floats.merge_and_unload(), False
        elif step == "load" and not has_adapter:
            floats = grown(llama(index).eval(), draw.choice([0.3, 3]))
            load(model, draw.choice([lambda floats: floats, stored, calibrated])(floats=floats), is_sharded, path)
        elif step == "copy" and not is_sharded:
            model = copy.deepcopy(model)
        elif step == "shard" and not is_sharded:
            model, is_sharded = fp8bridge.prepare(model, mesh=mesh()), True
        elif step == "save":
            draw.choice([by_checkpoint, without_stored_weights])(model, model, path)
        elif step == "export" and not has_adapter:
            fp8bridge.export(model, path)
            model, is_sharded = read(path, recipe="tensorwise"), False
        else:
            continue
        taken.append(step)
    plain = copy.deepcopy(floats).merge_and_unload() if has_adapter else floats
    dynamic = error(logits(stored(floats=plain)), logits(floats))
    assert error(logits(model), logits(floats)) < 1.5 * dynamic, (seed, taken)
    return taken


def load(model, source, is_sharded, path):
    if not is_sharded:
        return model.load_state_dict(source.state_dict())
    if dist.get_rank() == 0:
        fp8bridge.save(source, path)
    dist.barrier()
    return fp8bridge.load(model, path)


def random_sequences(seeds, folder):
    warnings.simplefilter("ignore")
    taken = [after_a_random_sequence(seed, folder) for seed in seeds]
    assert len(seeds) < 10 or len(set(itertools.chain(*taken))) == 8


@pytest.mark.parametrize(
    "seeds",
    [
        range(3),
        pytest.param(range(3, 13), marks=pytest.mark.sweep),
        pytest.param(range(13, 150), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_any_sequence_ends_about_as_right_as_dynamic_scales(two, tmp_path, seeds):
    two.run(random_sequences, seeds, tmp_path)


def sharded_scales_come_and_go(sizes, folder):
    source, target = calibrated(floats=grown(llama()), mesh=mesh(**sizes)), stored(mesh=mesh(**sizes))
    logits(target)
    by_dcp_in_place(source, target, folder)
    assert torch.equal(logits(target), logits(source)) and kinds(target) == {"calibrated"}
    target.load_state_dict(source.state_dict())
    assert torch.equal(logits(target), logits(source)) and kinds(target) == {"calibrated"}
    dynamic = with_another_norm(stored(floats=grown(llama()), mesh=mesh(**sizes)))
    assert torch.equal(logits(with_another_norm(target)), logits(dynamic)) and kinds(target) == {"dynamic"}


@pytest.mark.parametrize("sizes", [{"dp_shard": 2}, {"tp": 2}], ids=str)
def test_on_a_mesh(two, tmp_path, sizes):
    with pytest.warns(Fp8Warning, match="calibration="):
        two.run(sharded_scales_come_and_go, sizes, tmp_path)


def under_ddp():
    model = calibrated().bfloat16()
    want = logits(model)
    assert torch.equal(logits(nn.parallel.DistributedDataParallel(model)), want) and kinds(model) == {"calibrated"}


def test_ddps_first_broadcast_is_no_change(two):
    two.run(under_ddp)


def has_input_scales(model):
    return any(key.endswith("input_scale") for key in dict(fp8bridge.export_tensors(model)))


def after_a_fused_step(sizes):
    options = {"mesh": mesh(**sizes)} if sizes else {}
    model = calibrated(**options)
    norm = model.model.layers[0].input_layernorm.weight
    model(IDS, labels=IDS).loss.backward()
    torch.optim.AdamW([norm], 0.1, fused=True).step()
    assert kinds(model) == {"calibrated"}
    logits(model)
    assert kinds(model) == {"dynamic"}


@pytest.mark.parametrize("sizes", [{}, {"dp_shard": 2}], ids=str)
def test_the_step_of_a_fused_optimizer_is_noticed_at_the_next_forward(two, sizes):
    with pytest.warns(Fp8Warning, match="calibration="):
        two.run(after_a_fused_step, sizes)


def after_a_write_to_one_shard():
    model = calibrated(mesh=mesh())
    assert has_input_scales(model)
    model.model.layers[0].input_layernorm.weight.data.to_local().mul_(1 + 2 * dist.get_rank())
    assert not has_input_scales(model) and kinds(model) == {"dynamic"}


def test_a_write_that_only_one_rank_can_see_ends_the_scales_on_all(two):
    with pytest.warns(Fp8Warning, match="input_layernorm.weight has changed"):
        two.run(after_a_write_to_one_shard)


def test_small_changes_add_up():
    model = calibrated()
    with pytest.warns(Fp8Warning, match="calibration="):
        for _ in range(10):
            model.model.norm.weight.data *= 1.003
            model.state_dict()
    assert kinds(model) == {"dynamic"}
