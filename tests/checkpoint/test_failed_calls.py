"""A call that fails or is refused changes nothing, and raises on every rank."""

import warnings

import fresh_python
import pytest
import torch
import torch.distributed as dist
import transformers
from diffusers.hooks import apply_group_offloading
from expert_checks import moe
from published_files import logits, pretrained
from ranks import mesh
from support import error, llama

import fp8bridge
from fp8bridge import Fp8Warning


def stored(model, **options):
    return fp8bridge.prepare(model.eval(), mode="inference", **options)


@pytest.mark.parametrize("mode", ["inference", "train"])
@pytest.mark.parametrize("source", ["checkpoint", "floats"])
def test_a_model_that_was_made_under_inference_mode_loads(tmp_path, mode, source):
    want = fp8bridge.prepare(llama(1), mode=mode)
    fp8bridge.save(want, tmp_path) if source == "checkpoint" else llama(1).save_pretrained(tmp_path)
    with torch.inference_mode():
        model = fp8bridge.prepare(llama(), mode=mode)
    fp8bridge.load(model, tmp_path)
    assert torch.equal(logits(model), logits(want))


def refuses_nan(folder, build, sizes):
    for mode in ("inference", "train"):
        model = fp8bridge.prepare(build(seed=1).eval(), mesh=sizes and mesh(**sizes), mode=mode)
        before = logits(model)
        with pytest.raises(fp8bridge.Error, match="holds NaN or inf"):
            fp8bridge.load(model, folder)
        assert torch.equal(logits(model), before)


@pytest.mark.parametrize(("build", "value"), [(llama, torch.nan), (moe, -torch.inf)])
def test_nan_in_a_float_folder_is_refused(two, tmp_path, build, value):
    mlp = (source := build()).model.layers[-1].mlp
    (mlp.experts.down_proj if build is moe else mlp.down_proj.weight).data.view(-1)[-1] = value
    source.save_pretrained(tmp_path)
    refuses_nan(tmp_path, build, None)
    two.run(refuses_nan, tmp_path, build, {"dp_shard": 2})
    with pytest.raises(fp8bridge.Error, match="holds NaN or inf"):
        pretrained(tmp_path, quantization_config=fp8bridge.Fp8Config())


@pytest.mark.expects_warning("of the weights are in FP8")
def test_a_state_dict_of_other_shapes_leaves_the_experts_in_fp8():
    model = stored(moe())
    before = fp8bridge.report(model).converted
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(stored(moe(num_experts=8), skip="*.experts").state_dict())
    assert fp8bridge.report(model).converted == before


def raises_on_both(folder):
    model = stored(moe(), mesh=mesh())
    before = fp8bridge.report(model).converted
    fp8bridge.save(stored(moe(), mesh=mesh(), skip="*.experts"), folder / "checkpoint")
    with warnings.catch_warnings(), pytest.raises(Fp8Warning, match="between float and FP8"):
        warnings.filterwarnings("error", ".*between float and FP8")
        fp8bridge.load(model, folder / "checkpoint")
    assert fp8bridge.report(model).converted == before
    model = llama()
    if dist.get_rank() == 1:
        apply_group_offloading(model, torch.device("cpu"), offload_type="leaf_level", offload_to_disk_path=str(folder))
    with pytest.raises(fp8bridge.Error, match="Group offloading"):
        stored(model, mesh=mesh())
    assert all(type(each) is torch.nn.Parameter for each in model.parameters())
    llama().save_pretrained(folder / "floats")
    dist.barrier()
    with pytest.raises(fp8bridge.Error, match="no record of writing"):
        stored(llama(), mesh=mesh()).save_pretrained(folder / "floats")


@pytest.mark.expects_warning("of the weights are in FP8")
def test_what_one_rank_refuses_is_raised_on_all(two, tmp_path):
    two.run(raises_on_both, tmp_path)


def test_gemma_3n_loads_from_the_meta_device(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": [128, 128], "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"head_dim": 16, "vocab_size": 128, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 16}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "activation_sparsity_pattern": [0.5, 0.0]}
    config = transformers.Gemma3nTextConfig(num_kv_shared_layers=0, **sizes, **layers)
    (source := transformers.Gemma3nForCausalLM(config)).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.Gemma3nForCausalLM(config)
    fp8bridge.load(stored(model), tmp_path)
    assert error(logits(model), logits(stored(source))) < 1e-5


@pytest.mark.sweep
def test_the_first_model_that_modelopt_gets_is_freed():
    script = """
import gc, weakref, torch, fp8bridge
model = weakref.ref(fp8bridge.prepare(torch.nn.Sequential(torch.nn.Linear(64, 64)), "modelopt"))
gc.collect()
assert model() is None
"""
    result = fresh_python.run(script)
    assert result.returncode == 0, result.stderr
