"""What the releases stored still opens, and what they offered is still there. See data/release_*/written_by.py."""

import copy
import inspect
import shutil
import warnings
from pathlib import Path

import fresh_python
import pytest
import torch
import torch.distributed as dist
from published_files import written
from ranks import Ranks, mesh, values
from sharded_checks import warns_once
from support import DATA, FP8_OUTPUT, data, error, mlp, tokens
from torch import nn
from torch.distributed.tensor import distribute_tensor

import fp8bridge

pytestmark = pytest.mark.expects_warning("of the weights are in FP8")

FILES, MODELS, THIRD = DATA / "release_1", DATA / "release_2" / "models", DATA / "release_3"
SIGNATURES = {
    "prepare": "model, backend='auto', mesh=None, *, mode='train', recipe=None, tp_plan='auto', fsdp=None, skip=None, "
    "include=None, calibration=None, sparsity=None, fallback=True, "
    "fp8_gradients=False, fp8_activations=False",
    "report": "model",
    "compare": "model, reference, batch=None, *, batches=None, speed=False",
    "save": "model, path, *, optimizer=None, extra=None, wait=True, stored_weights=True",
    "load": "model, path, *, optimizer=None, revision=None, token=None",
    "export": "model, path, format=None, *, recipe=None, tokenizer=None, kv_cache=None",
    "convert": "source, target, *, recipe=None, format=None, skip=None, include=None, revision=None, adapter=None",
    "export_tensors": "model, format=None, *, recipe=None",
    "Fp8Config": "backend='auto', mode='inference', recipe=None, skip=None, include=None, "
    "fp8_gradients=False, fp8_activations=False",
    "patch": "",
    "unpatch": "",
}


def test_the_public_api():
    assert sorted(fp8bridge.__all__) == sorted([*SIGNATURES, "Error", "Fp8Warning", "__version__"])
    assert fp8bridge.__version__ == "0.2.0" and issubclass(fp8bridge.Fp8Warning, UserWarning)
    for name, wanted in SIGNATURES.items():
        parameters = inspect.signature(getattr(fp8bridge, name)).parameters.values()
        assert str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])) == f"({wanted})"


@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.parametrize("name", ["mixtral", "classifier"])
def test_a_checkpoint_a_state_dict_and_a_whole_model(name, mode):
    folder = FILES / f"{name}_{mode}"
    saved, whole = (
        torch.load(folder / "state.pt", weights_only=True),
        torch.load(folder / "model.pt", weights_only=False),
    )
    # A state dict changes no layer's format, so the upgrade step is to name those whose default has changed.
    changed = {"skip": "*.experts"} if name == "mixtral" else {"include": "score"}
    from_state, from_checkpoint = (
        fp8bridge.prepare(type(whole)(whole.config).eval(), mode=mode, **options) for options in (changed, {})
    )
    from_state.load_state_dict(saved["state"])
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        fp8bridge.load(from_checkpoint, folder)
    assert sum("between float and FP8" in str(each.message) for each in seen) == (name == "mixtral" or mode != "train")
    for model in (whole, from_state, from_checkpoint):
        assert error(model(tokens(2, 5)).logits, saved["logits"]) < 1e-5
        assert fp8bridge.report(fp8bridge.prepare(model)).converted == saved["converted"]


@pytest.mark.parametrize("name", ["mixtral", "classifier"])
def test_a_state_dict_opens_without_the_upgrade_step_and_changes_no_layer(name):
    folder = FILES / f"{name}_inference"
    saved, whole = torch.load(folder / "state.pt"), torch.load(folder / "model.pt", weights_only=False)
    model = fp8bridge.prepare(type(whole)(whole.config).eval(), mode="inference")
    before = fp8bridge.report(model).converted
    model.load_state_dict(saved["state"])
    assert fp8bridge.report(model).converted == before != saved["converted"]
    assert error(model(tokens(2, 5)).logits, saved["logits"]) < (FP8_OUTPUT if name == "mixtral" else 1e-5)


@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.expects_warning("changes between float and FP8")
def test_a_run_with_float_experts_resumes_again_from_its_own_checkpoint(mode, tmp_path):
    whole = torch.load(FILES / f"mixtral_{mode}" / "model.pt", weights_only=False)
    for folder in (FILES / f"mixtral_{mode}", tmp_path):
        model = fp8bridge.prepare(type(whole)(whole.config).eval(), mode=mode)
        before = [(id(each), each.requires_grad) for each in model.parameters()]
        fp8bridge.load(model, folder)
        fp8bridge.save(model, tmp_path)
        assert error(model(tokens(2, 5)).logits, whole(tokens(2, 5)).logits) < 1e-5
        assert [(id(each), each.requires_grad) for each in model.parameters()] == before


def into_a_sharded_model(name, mode):
    folder = FILES / f"{name}_{mode}"
    whole = torch.load(folder / "model.pt", weights_only=False)
    changed = {"skip": "*.experts"} if name == "mixtral" else {"include": "score"}
    model, named = (
        fp8bridge.prepare(type(whole)(whole.config).eval(), mesh=mesh(), mode=mode, **options)
        for options in ({}, changed)
    )
    with warns_once("between float and FP8"):
        fp8bridge.load(model, folder)
    fp8bridge.load(named, folder)
    for each in (model, named):
        assert fp8bridge.report(each).converted == fp8bridge.report(whole).converted
        assert all(torch.equal(values(each.state_dict()[k]), values(v)) for k, v in whole.state_dict().items())
        assert error(each(tokens(2, 5)).logits, whole(tokens(2, 5)).logits) < 1e-5


@pytest.mark.parametrize(
    ("name", "mode"), [("mixtral", "train"), ("mixtral", "inference"), ("classifier", "inference")]
)
def test_a_sharded_model_follows_the_checkpoint_too(two, name, mode):
    two.run(into_a_sharded_model, name, mode)


def test_an_old_pickle_opens_before_fp8bridge_is_imported():
    script = f"import torch; print(type(torch.load({str(DATA / 'native_0.1.pt')!r}, weights_only=False)))"
    assert fresh_python.run(script).stdout == "<class 'dict'>\n"


def pickled_hooks():
    from torch.distributed.tensor import DTensor, Replicate

    over, saved = mesh(tp=1), torch.load(FILES / "hooks.pt", weights_only=False)
    model, want = saved["load-hook"]
    assert error(model(data(3, 16)), want) < 1e-6
    state = {"0.weight": distribute_tensor(mlp(16, 16, seed=1)[0].weight.detach(), over)}
    (hook,) = model[0]._load_state_dict_pre_hooks.values()
    hook(state, "0.")
    assert torch.equal(state["0.weight"].to_local(), fp8bridge.prepare(mlp(16, 16, seed=1), mode="inference")[0].weight)
    for mode in ("train", "inference"):
        model, x = saved[f"tp-{mode}"], data(3, 16)
        assert fp8bridge.report(model).converted == ["1", "3"]
        whole = fp8bridge.prepare(mlp(16, 32), mode=mode)  # the seed gave the pickled layer these weights
        spread = DTensor.from_local(x, model[1].weight.device_mesh, [Replicate()])
        assert error(model[1](spread).to_local(), whole(x)) < 1e-6
        assert torch.equal(model[4](x), nn.LayerNorm(16)(x)) and len(model[0]._forward_hooks) == 1
    report, comparison = saved["results"]
    assert report.converted == ["0"] and report.to_dict()["patches"] == [] and "1 layers in FP8" in str(report)
    assert comparison.layers[0].snr_db == pytest.approx(29, abs=3) and dist.get_world_size() == 1


def test_pickled_hooks_and_results(tmp_path):
    one = Ranks(1, tmp_path)
    one.run(pickled_hooks)
    one.run(pickled_with_tensor_parallelism)
    one.stop()


def test_whole_pickles_of_the_second_release():
    models = torch.load(DATA / "release_2" / "models.pt", weights_only=False)
    assert all(error(model(data(3, 16)), want) < 1e-6 for model, want in models.values())
    (merged, _), (stored, _) = models["merged"], models["stored"]
    fp8bridge.prepare(merged)
    merged[0].unmerge()
    assert torch.equal(merged[0].base_layer.weight, stored[0].weight)


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        (MODELS / "experts_train", {}),
        (MODELS / "experts_inference", {"mode": "inference"}),
        (MODELS / "mxfp8_train", {"recipe": "mxfp8"}),
        (MODELS / "mxfp8_inference", {"mode": "inference", "recipe": "mxfp8"}),
        (MODELS / "config", {"mode": "inference", "recipe": "rowwise"}),
        (THIRD / "config", {"mode": "inference", "recipe": "rowwise"}),
        (THIRD / "calibrated", {"mode": "inference", "recipe": "tensorwise"}),
        (THIRD / "gradients", {"mode": "inference", "recipe": "blockwise", "fp8_gradients": True}),
        (THIRD / "trained", {"recipe": "rowwise", "fp8_activations": True}),
    ],
    ids=lambda each: each.relative_to(DATA).as_posix() if isinstance(each, Path) else "",
)
def test_models_of_the_later_releases(folder, options, tmp_path):
    saved = torch.load(folder / "state.pt", weights_only=True)
    whole = torch.load(folder / "model.pt", weights_only=False)
    from_state, from_checkpoint = (fp8bridge.prepare(type(whole)(whole.config).eval(), **options) for _ in range(2))
    from_state.load_state_dict(saved["state"])
    fp8bridge.load(from_checkpoint, folder)
    assert error(whole(tokens(2, 5)).logits, saved["logits"]) < 1e-5
    whole.load_state_dict(from_state.state_dict())  # through the hooks that were pickled
    torch.save(whole, tmp_path / "again.pt")
    again = torch.load(tmp_path / "again.pt", weights_only=False)
    for model in (whole, from_state, from_checkpoint, copy.deepcopy(whole), again):
        assert error(model(tokens(2, 5)).logits, saved["logits"]) < 1e-5
        assert fp8bridge.report(model).converted == saved["converted"]
        assert fp8bridge.report(model).skipped == fp8bridge.report(from_state).skipped


def test_other_libraries_models_of_the_second_release():
    models = torch.load(MODELS / "others.pt", weights_only=False)
    for model, inputs, want in models.values():
        got = model(*inputs)
        assert error(getattr(got, "sample", got), want) < 1e-6
    assert fp8bridge.report(models["flux"][0]).skipped["transformer_blocks.0.attn.to_q"] == "matched skip="


def test_other_libraries_models_of_the_third_release():
    from diffusers import FluxTransformer2DModel

    models = torch.load(THIRD / "others.pt", weights_only=False)
    saved = FluxTransformer2DModel.from_pretrained(THIRD / "diffusers", quantization_config=fp8bridge.Fp8Config())
    for model, inputs, want in (*models.values(), (saved, *models["flux"][1:])):
        got = model(*inputs)
        assert error(getattr(got, "sample", got), want) < 1e-6
    merged = fp8bridge.prepare(models["merged"][0])
    merged[0].unmerge()
    assert torch.equal(merged[0].base_layer.weight, fp8bridge.prepare(mlp(32, 32), mode="inference")[0].weight)


@pytest.mark.parametrize("name", ["export", "converted", "save_pretrained", "single_file/model.safetensors"])
def test_folders_of_the_third_release(name):
    whole = torch.load(THIRD / "config" / "model.pt", weights_only=False)
    model = fp8bridge.prepare(type(whole)(whole.config).eval(), mode="inference", recipe="rowwise")
    fp8bridge.load(model, THIRD / name)
    assert error(model(tokens(2, 5)).logits, torch.load(THIRD / "config" / "state.pt")["logits"]) < 1e-5


def test_a_pickled_model_of_the_third_release_is_exported_as_its_source_was():
    exported = dict(fp8bridge.export_tensors(torch.load(THIRD / "config" / "model.pt", weights_only=False)))
    source, _ = written(THIRD / "export")
    assert exported.keys() == source.keys()
    assert all(torch.equal(exported[key].float(), source[key].float()) for key in source)


def test_an_optimizer_and_results_of_the_third_release():
    model = torch.load(THIRD / "trained" / "model.pt", weights_only=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    want = fp8bridge.load(model, THIRD / "trained", optimizer=optimizer)["momentum"]["momentum_buffer"]
    assert want.any() and torch.equal(optimizer.state[model.model.norm.weight]["momentum_buffer"], want)
    report, comparison = torch.load(THIRD / "results.pt", weights_only=False)
    assert set(report.converted) == {each.name for each in comparison.layers} and "5 layers in FP8" in str(report)


def pickled_with_tensor_parallelism():
    from torch.distributed.tensor import DTensor, Replicate

    model, x = torch.load(MODELS / "tensor_parallel.pt", weights_only=False), data(3, 16)
    mesh(tp=1)
    assert fp8bridge.report(model).converted == ["1", "3"]
    spread = DTensor.from_local(x, model[1].weight.device_mesh, [Replicate()])
    assert error(model[1](spread).to_local(), fp8bridge.prepare(mlp(16, 32), mode="inference")(x)) < 1e-6
    assert torch.equal(model[4](x), nn.LayerNorm(16)(x))


def test_folders_of_the_second_release(tmp_path):
    shutil.copytree(DATA / "release_2", tmp_path, dirs_exist_ok=True)
    models = [fp8bridge.prepare(mlp(16, 16, 16, seed=seed), mode="inference") for seed in range(3)]
    wanted = [each(data(3, 16)) for each in models]
    model = models[2]
    assert fp8bridge.load(model, tmp_path / "both") == "the checkpoint"
    assert torch.equal(model(data(3, 16)), wanted[1])
    for name in ("export", "without_stored_weights"):
        model[0].bias.data.zero_()
        fp8bridge.load(model, tmp_path / name)
        assert torch.equal(model(data(3, 16)), wanted[0])
    fp8bridge.export(models[1], tmp_path / "export")
    fp8bridge.load(model, tmp_path / "export")
    assert torch.equal(model(data(3, 16)), wanted[1]) and len(list((tmp_path / "export").glob("*.safetensors"))) == 1


def pickled_transformer_engine_models():
    wanted = torch.load(FILES / "te_outputs.pt")
    for name, model in torch.load(FILES / "te_models.pt", weights_only=False).items():
        assert error(model(data(16, 16)), wanted[name]) < 1e-6
        assert {(each.recipe, each.kernel) for each in fp8bridge.report(model).layers} == {(name, "Transformer Engine")}


def test_a_pickled_transformer_engine_model(te_two):
    te_two.run(pickled_transformer_engine_models)


def with_a_wrapped_head(mode, is_sharded=False):
    import peft
    from transformers import AutoConfig, AutoModelForCausalLM

    def build(**options):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder.parent))
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, **saved["wrapped"])).eval()
        return fp8bridge.prepare(model, mesh=mesh() if is_sharded else None, mode=mode, **options)

    folder = DATA / "release_3_peft" / mode
    saved = torch.load(folder / "state.pt", weights_only=True)
    wrapped = {"train": "*.lm_head", "inference": ["*.lm_head.base_layer", "*.shared_expert_gate.base_layer"]}
    followed, named = build(), build(include=wrapped[mode])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*between float and FP8")
        fp8bridge.load(followed, folder)
    if is_sharded:
        fp8bridge.load(named, folder)
    else:
        named.load_state_dict(saved["state"])
    for model in (followed, named):
        assert fp8bridge.report(model).converted == saved["converted"]
        assert error(model(tokens(2, 5)).logits, saved["logits"]) < 1e-5


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_a_head_and_a_router_that_were_converted_inside_pefts_wrappers(two, mode):
    with_a_wrapped_head(mode)
    two.run(with_a_wrapped_head, mode, True)
