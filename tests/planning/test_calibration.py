"""Static input scales on the native backend."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from expert_checks import EXPERTS, moe
from published_files import logits, on_meta, pretrained, written
from ranks import mesh
from safetensors.torch import load_model, save_model
from support import data, error, llama, mlp, tokens
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import fp8bridge
from fp8bridge.parallel.dtensors import local_part

BATCHES = [tokens(1, 1), {"input_ids": tokens(1, 2, 1)}, (tokens(1, 1, 2),)]
STATIC = {"mode": "inference", "recipe": "tensorwise"}


def sparse():
    """Most of its experts get no token."""
    return moe(num_experts=16)


def scales(model):
    weights = {name: local_part(each) for name, each in model.named_parameters()}
    return {name: each.recipe.input_scale for name, each in weights.items() if hasattr(each, "recipe")}


@pytest.mark.parametrize("build", [llama, sparse])
def test_the_scales_are_those_of_modelopts_max_calibration(build):
    import modelopt.torch.quantization as mtq

    def run(model):
        for each in (BATCHES[0], BATCHES[1]["input_ids"], *BATCHES[2]):
            model(each)

    model = fp8bridge.prepare(build(), **STATIC, calibration=iter(BATCHES))
    theirs = mtq.quantize(build(), mtq.FP8_DEFAULT_CFG, run)
    names = {
        name: name.replace(".weight", ".input_quantizer") if "weight" in name else f"{name}_input_quantizer"
        for name in scales(model)
    }
    assert scales(model) == {name: float(theirs.get_submodule(each).amax / 448) for name, each in names.items()}
    assert scales(fp8bridge.prepare(build(), **STATIC, calibration=run)) == scales(model)
    assert {each.scales for each in fp8bridge.report(model).layers} == {"calibrated"} and model.training


def test_the_forward_saturates_at_the_scale_and_compare_shows_it():
    x, model = data(9, 32), fp8bridge.prepare(mlp(32, 16), **STATIC, calibration=[data(9, 32)])
    dynamic, limit = fp8bridge.prepare(mlp(32, 16), **STATIC), x.abs().max()
    assert error(model(3 * x), dynamic((3 * x).clamp(-limit, limit))) < 1e-5
    assert fp8bridge.compare(model, mlp(32, 16), 3 * x).layers[0].input_saturated == pytest.approx(
        ((3 * x).abs() > limit).float().mean()
    )


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_other_experts_get_the_largest_input_of_each_product(family):
    floats, seen, batch = moe(family), [], tokens(2, 9)
    experts = next(each for name, each in floats.named_modules() if name.endswith(".experts"))
    if family == "gpt_oss":
        gate = experts._apply_gate
        experts._apply_gate = lambda x: seen.append(out := gate(x)) or out
        floats.set_experts_implementation("eager")
    else:
        experts.register_forward_pre_hook(lambda _, args: seen.append(inner_input(experts, args[0])))
    floats.eval()(batch)
    model = fp8bridge.prepare(moe(family), **STATIC, calibration=[batch])
    (got,) = [scale for name, scale in scales(model).items() if name.endswith("experts.down_proj")]
    assert got == pytest.approx(max(float(each.detach().abs().max()) for each in seen) / 448, rel=1e-5)
    assert error(model.eval()(batch).logits, floats(batch).logits) < 0.3


def inner_input(experts, x):
    gate, up = torch.bmm(x.view(4, -1, 64), experts.gate_up_proj).chunk(2, -1)
    return up * experts.act_fn(gate)


def on_ranks(sizes, is_sharded_first):
    own = BATCHES if "tp" in sizes else BATCHES[dist.get_rank() :: 2]
    model, options = sparse(), STATIC
    if is_sharded_first:
        want = scales(fp8bridge.prepare(fp8bridge.prepare(sparse(), **STATIC), calibration=BATCHES))
        logits(model := fp8bridge.prepare(model, mesh=mesh(**sizes), **STATIC))
        options = {}
    else:
        want = scales(fp8bridge.prepare(sparse(), **STATIC, calibration=BATCHES))
    fp8bridge.prepare(model, mesh=mesh(**sizes), **options, calibration=own)
    if not is_sharded_first:
        assert scales(model) == want
    assert scales(model) == pytest.approx(want, rel=0.1)  # dynamic scales are per rank's batch, and sums are split
    whole = fp8bridge.prepare(sparse(), **STATIC)
    for name, scale in scales(model).items():
        whole.get_parameter(name).recipe = whole.get_parameter(name).recipe._replace(input_scale=scale)
    assert error(logits(model), logits(whole)) < (0.02 if "tp" in sizes else 1e-4)
    everyones = [None] * 2
    dist.all_gather_object(everyones, scales(model))
    assert everyones[0] == everyones[1]
    with pytest.raises(fp8bridge.Error, match="calibration is empty"):
        fp8bridge.prepare(model, mesh=mesh(**sizes), calibration=own * dist.get_rank())


@pytest.mark.parametrize("is_sharded_first", [False, True])
@pytest.mark.parametrize("dimension", ["dp_shard", "tp", "ep"])
def test_ranks_agree_with_one_process(two, dimension, is_sharded_first):
    two.run(on_ranks, {dimension: 2}, is_sharded_first)


def calibrated_again(sizes):
    over = {"mesh": mesh(**sizes)} if sizes else {}
    small, large = [data(8, 64) / 100], [data(8, 64)]
    model = fp8bridge.prepare(mlp(64, 64, 64), **STATIC, **over, calibration=small)
    before, output = scales(model), model(*large)
    with pytest.raises(fp8bridge.Error, match="calibration raised"):
        fp8bridge.prepare(model, **over, calibration=[*large, "text"])
    assert scales(model) == before and torch.equal(model(*large), output)

    never_static = fp8bridge.prepare(mlp(64, 64, 64), **STATIC, **over)
    for each in (model, never_static):
        fp8bridge.prepare(each, **over, calibration=large)
    assert scales(model) == scales(never_static) and torch.equal(model(*large), never_static(*large))


def test_earlier_scales_do_not_clip_what_a_second_calibration_measures(two):
    calibrated_again({})
    two.run(calibrated_again, {"dp_shard": 2})


@pytest.mark.expects_warning("The export has no tokenizer")
def test_the_scales_survive_what_comes_next(tmp_path):
    model = fp8bridge.prepare(sparse().eval(), **STATIC, calibration=[tokens(2, 9)])
    fp8bridge.save(model, tmp_path / "checkpoint")
    fp8bridge.export(model, tmp_path / "served")
    fp8bridge.load(resumed := fp8bridge.prepare(on_meta(tmp_path / "served"), **STATIC), tmp_path / "checkpoint")
    served = pretrained(tmp_path / "served", quantization_config=fp8bridge.Fp8Config(recipe="tensorwise"))
    by_state = fp8bridge.prepare(sparse().eval(), **STATIC)
    by_state.load_state_dict(model.state_dict())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), resumed, served, by_state):
        assert scales(other) == scales(model) and torch.equal(logits(other), logits(model))
    assert scales(copy.deepcopy(model).to(torch.bfloat16)) == scales(fp8bridge.prepare(model, **STATIC))
    assert (
        written(tmp_path / "served")[0][f"{EXPERTS}.15.down_proj.input_scale"] == scales(model)[f"{EXPERTS}.down_proj"]
    )


def by_torchs_checkpoints(way, folder):
    def prepared(**options):
        return fp8bridge.prepare(sparse().eval(), mesh=mesh(dp_shard=2), **STATIC, **options)

    target = prepared(calibration=[tokens(1, 1)])
    for source in (prepared(calibration=[tokens(2, 9)]), prepared()):
        is_broadcast = way == "broadcast"
        how = StateDictOptions(way in ("full", "broadcast"), is_broadcast, broadcast_from_rank0=is_broadcast)
        state = get_model_state_dict(source, options=how)
        assert scales(target) != scales(source)
        if way == "files":
            dcp.save({"model": state}, checkpoint_id=folder)
            dcp.load({"model": (state := get_model_state_dict(target))}, checkpoint_id=folder)
        set_model_state_dict(target, state, options=how)
        assert scales(target) == scales(source) and torch.equal(logits(target), logits(source))


@pytest.mark.parametrize("way", ["sharded", "full", "broadcast", "files"])
def test_the_scales_follow_torchs_distributed_state_dicts(two, way, tmp_path):
    with pytest.warns(fp8bridge.Fp8Warning, match="has been written to") as said:  # by the source without scales
        two.run(by_torchs_checkpoints, way, tmp_path)
    assert len(said) == 1


def test_the_scales_survive_safetensors_and_save_pretrained(tmp_path):
    model, loaded = fp8bridge.prepare(llama(), **STATIC, calibration=BATCHES), fp8bridge.prepare(llama(), **STATIC)
    save_model(model, tmp_path / "model.safetensors")
    load_model(loaded, tmp_path / "model.safetensors")
    model.save_pretrained(tmp_path / "saved")
    again = pretrained(tmp_path / "saved", quantization_config=fp8bridge.Fp8Config(recipe="tensorwise"))
    assert scales(loaded) == scales(again) == scales(model) and all(scales(model).values())


@pytest.mark.expects_warning("did not reach", "The export has no tokenizer", "of the weights are in FP8")
def test_layers_that_stay_dynamic_are_exported_and_loaded_so(tmp_path):
    model = fp8bridge.prepare(llama(), **STATIC, calibration=lambda each: each.model.layers[0].mlp(data(3, 64)))
    fp8bridge.export(model, tmp_path)
    loaded = pretrained(tmp_path, quantization_config=fp8bridge.Fp8Config(recipe="tensorwise"))
    assert scales(loaded) == scales(model) and sum(map(bool, scales(model).values())) == 3


def test_torchs_encoder_with_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), 1)
    batch = {"src": data(2, 3, 16), "src_key_padding_mask": torch.tensor([[False] * 3, [False, True, True]])}
    found = scales(fp8bridge.prepare(encoder, **STATIC, calibration=[batch]))
    assert found["layers.0.linear2.weight"] > 0 and found["layers.0.self_attn.out_proj.weight"] > 0


DIRECT = {
    "matmul": lambda x, weight, other: x @ weight.T,
    "slice": lambda x, weight, other: nn.functional.linear(x, weight=weight[16:]).repeat(1, 2),
    "another dtype": lambda x, weight, other: nn.functional.linear(x, weight.bfloat16().type_as(x)),
    "contiguous": lambda x, weight, other: x @ weight.T.contiguous(),
    "data": lambda x, weight, other: x @ weight.data.T,
    "cat": lambda x, weight, other: nn.functional.linear(x, torch.cat([other, weight]))[:, 32:],
    "chunk": lambda x, weight, other: (x @ weight.chunk(2)[1].T).repeat(1, 2),
    "bmm": lambda x, weight, other: torch.bmm(x[None], weight.T[None])[0],
    "tensordot": lambda x, weight, other: torch.tensordot(x, weight, ([1], [1])),
    "multi_dot": lambda x, weight, other: torch.linalg.multi_dot([x, weight.T]),
}


class Reusing(nn.Module):
    """Its first layer's weight also multiplies a far larger input."""

    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.first, self.second = way, nn.Linear(32, 32), nn.Linear(32, 32)
        self.first.weight = self.second.weight if "tied" in way else self.first.weight

    def forward(self, x):
        if self.way == "tied":
            return self.first(x) + self.second(64 * x)
        if self.way == "tied, the larger first":
            return self.second(x) + self.first(64 * x)
        return DIRECT[self.way](64 * x, self.first.weight, self.second.weight) + self.second(self.first(x))


@pytest.mark.parametrize("is_stored_first", [False, True])
@pytest.mark.parametrize("way", ["tied", "tied, the larger first", *DIRECT])
def test_a_weights_scale_covers_all_that_it_multiplies(way, is_stored_first):
    x, model = data(8, 32), fp8bridge.prepare(Reusing(way), **STATIC) if is_stored_first else Reusing(way)
    fp8bridge.prepare(model, **STATIC, calibration=[x])
    assert scales(model)["first.weight"] == float(64 * x.abs().max() / 448)
    assert error(model(x), Reusing(way)(x)) < 0.05


@pytest.mark.parametrize("way", ["contiguous", "tensordot"])
def test_so_it_does_under_inference_mode(way):
    x = data(8, 32)
    model = fp8bridge.prepare(Reusing(way), **STATIC, calibration=torch.inference_mode()(lambda model: model(x)))
    assert scales(model)["first.weight"] == float(64 * x.abs().max() / 448)


def reused_on_ranks():
    x, model = data(8, 32), fp8bridge.prepare(Reusing("matmul"), **STATIC)
    fully_shard(model, mesh=mesh())
    fp8bridge.prepare(model, mesh=mesh(), calibration=[x])
    assert scales(model)["first.weight"] == float(64 * x.abs().max() / 448)


def test_so_does_that_of_a_weight_that_fsdp_gathers(two):
    two.run(reused_on_ranks)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.spare = nn.ModuleList(nn.Linear(16, 16) for _ in range(3)), nn.Linear(16, 16)

    def forward(self, x):
        return self.experts[0](x) + self.experts[1](2 * x)


def test_an_idle_expert_gets_its_siblings_scale_and_an_idle_layer_is_named():
    with pytest.warns(fp8bridge.Fp8Warning, match="did not reach spare,"):
        found = scales(fp8bridge.prepare(Routed(), **STATIC, calibration=[data(3, 16)]))
    assert found["experts.2.weight"] == found["experts.1.weight"] == 2 * found["experts.0.weight"]
    assert found["spare.weight"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": data(3, 16)}, "Put it in a list"),
        ({"calibration": [data(3, 16) / 0]}, "NaN or inf at 0.weight"),
        ({"calibration": [data(3, 7)]}, "calibration raised"),
        ({"recipe": "rowwise"}, "no scale to calibrate"),
        ({"backend": "torchao"}, "has no calibration="),
    ],
)
def test_a_refusal_changes_nothing(options, message):
    model = mlp(16, 16)
    with pytest.raises(fp8bridge.Error, match=message):
        fp8bridge.prepare(model, **STATIC | {"calibration": [data(3, 16)]} | options)
    assert not fp8bridge.report(model).converted and not model[0]._forward_pre_hooks and model.training


@pytest.mark.parametrize("tied", [True, False])
def test_the_warning_names_the_include_that_stores_large_embeddings(tied):
    config = transformers.LlamaConfig(**llama(vocab_size=4096, tie_word_embeddings=tied).config.to_dict())
    with pytest.warns(fp8bridge.Fp8Warning, match="Most of the rest are embeddings") as seen:
        fp8bridge.prepare(transformers.LlamaForCausalLM(config), mode="inference")
    include = ["model.embed_tokens"] if tied else ["model.embed_tokens", "lm_head"]
    assert f"include={include}" in str(seen[0].message)
    assert (
        fp8bridge.report(
            fp8bridge.prepare(transformers.LlamaForCausalLM(config), mode="inference", include=include)
        ).share
        == 1
    )
