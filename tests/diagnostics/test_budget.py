"""`compare`'s figures for a whole model, `skip_for`, and `speed=True` on a clock that the test turns."""

import copy
import dataclasses
import json
import math
import pickle
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from expert_checks import EXPERTS, moe
from ranks import mesh
from support import data, error, llama, mlp, tokens
from torch import nn

import fp8bridge
from fp8bridge.diagnostics import speed

BATCHES = [tokens(2, 24), tokens(1, 17, 1)]


def stored(reference, **options):
    return fp8bridge.prepare(copy.deepcopy(reference), **{"mode": "inference", "recipe": "rowwise"} | options)


def sharp():
    return llama(initializer_range=0.1).eval()


def kl_of(reference, **options):
    return fp8bridge.compare(stored(reference, **options), reference, batches=BATCHES).kl


@torch.no_grad()
def test_kl_and_perplexity_are_over_all_tokens_but_padding():
    reference, ids = sharp(), tokens(2, 12)
    model, mask = stored(reference), torch.tensor([[1] * 12, [1] * 5 + [0] * 7])
    result = fp8bridge.compare(model, reference, batches=iter([{"input_ids": ids, "attention_mask": mask}, BATCHES[1]]))
    texts = [ids[:1], ids[1:, :5], BATCHES[1]]
    ours, theirs = (torch.cat([each(text).logits[0] for text in texts]).log_softmax(1) for each in (model, reference))
    assert result.kl == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(1).mean()), rel=0.02)
    losses = [
        sum(each(text, labels=text).loss * (text.numel() - 1) for text in texts) / 31 for each in (model, reference)
    ]
    assert (result.perplexity, result.reference_perplexity) == pytest.approx(
        [math.exp(each) for each in losses], rel=2e-3
    )
    assert result.perplexity_change == result.perplexity / result.reference_perplexity - 1
    assert all(each.grad is None for each in reference.parameters()) and "KL from the reference" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["kl"] == pickle.loads(pickle.dumps(result)).kl


@pytest.mark.expects_warning("of the weights are in FP8")
def test_an_encoder_decoder_has_a_kl_and_an_encoder_has_none():
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 64}
    t5, ids = (
        transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval(),
        tokens(2, 9) % 64,
    )
    result = fp8bridge.compare(stored(t5), t5, {"input_ids": ids, "labels": ids})
    assert result.kl > 0 and result.reference_perplexity == pytest.approx(
        t5(ids, labels=ids).loss.exp().item(), rel=1e-4
    )
    bert = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
    result = fp8bridge.compare(model := stored(bert), bert, ids)
    assert result.kl is None and result.output_error == pytest.approx(error(model(ids)[0], bert(ids)[0]), rel=1e-4)
    with pytest.raises(fp8bridge.Error, match="Pass max_error="):
        result.skip_for(max_kl=0.1)


def test_a_layers_effect_is_its_share_of_the_kl_when_it_alone_is_fp8():
    reference, batches = sharp(), [tokens(8, 32, seed) for seed in range(2)]
    result = fp8bridge.compare(stored(reference), reference, batches=batches)
    alone = {}
    for each in result.layers:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fp8bridge.planning.checks, "warn_of_small_share", lambda plan: None)
            model = stored(reference, skip=lambda name, module, own=each.name: name != own)
        alone[each.name] = fp8bridge.compare(model, reference, batches=batches).kl
    effects, truth = torch.tensor([each.effect for each in result.layers]), torch.tensor(list(alone.values()))
    assert effects.sum() == pytest.approx(1) and effects.tolist() == sorted(effects.tolist(), reverse=True)
    assert truth.max() > 5 * truth.min() and error(effects, truth / truth.sum()) < 0.25


class Branches(nn.Module):
    """Both are as noisy, and one hardly counts."""

    def __init__(self):
        super().__init__()
        self.loud, self.faint = mlp(32, 32)[0], mlp(32, 32, seed=1)[0]

    def forward(self, x):
        return self.loud(x).mul_(10) + self.faint(x)


def test_a_budget_for_any_model_under_inference_mode():
    reference = Branches().requires_grad_(False)
    with torch.inference_mode():
        result = fp8bridge.compare(stored(reference), reference, data(256, 32))
        assert result.skip_for(max_error=result.output_error / 2) == ["loud"]
    assert result.layers[0].name == "loud" and result.layers[0].effect == pytest.approx(0.99, abs=0.01)
    reference.forward = torch.no_grad()(reference.forward)
    with pytest.warns(fp8bridge.Fp8Warning, match="only guessed"):
        assert fp8bridge.compare(stored(Branches()), reference, data(256, 32)).output_error == pytest.approx(
            result.output_error
        )


@dataclasses.dataclass
class Result:
    mask: torch.Tensor
    values: torch.Tensor


class Odd(Branches):
    def __init__(self, way):
        super().__init__()
        self.way = way

    def forward(self, x):
        self.kept = out = super().forward(x)
        if self.way == "numpy":
            return torch.from_numpy(out.numpy())
        return {"dataclass": Result(x > 0, out), "loss": out.square().mean(), "text": "done"}[self.way]


@pytest.mark.parametrize("way", ["dataclass", "loss", "numpy", "text"])
@pytest.mark.expects_warning("only guessed")
def test_other_outputs_and_forwards(way):
    reference = Odd(way)
    result = fp8bridge.compare(stored(reference), reference, data(256, 32))
    assert copy.deepcopy(reference).kept.grad_fn is None
    if way == "text":
        with pytest.raises(fp8bridge.Error, match="no tensor to compare"):
            result.skip_for(max_error=1)
    else:
        assert 0 < result.output_error < 0.05 and (way == "numpy" or result.layers[0].effect > 0.9)


def test_a_tuple_has_its_padding_and_a_label_past_the_head_is_passed_over():
    reference, ids, mask = llama(tie_word_embeddings=False), tokens(1, 8) % 100, torch.tensor([[1] * 5 + [0] * 3])
    reference.lm_head, ids[0, 2] = nn.Linear(64, 100), 120
    batches = (ids, mask), ids[:, :5]
    padded, short = (fp8bridge.compare(stored(reference, recipe="weight_only"), reference, each) for each in batches)
    assert (padded.kl, padded.perplexity) == pytest.approx((short.kl, short.perplexity), rel=0.02)


@pytest.mark.parametrize("build", [sharp, moe])
def test_the_list_meets_the_budget_in_whole_fused_groups(build):
    reference = build()
    result = fp8bridge.compare(model := stored(reference, skip="*.0.self_attn.o_proj"), reference, batches=BATCHES)
    before, skip = model(BATCHES[0]).logits, result.skip_for(max_kl=0.6 * result.kl)
    assert "model.layers.0.self_attn.o_proj" in skip and kl_of(reference, skip=skip) <= 0.6 * result.kl
    for parts in ("qkv", ("gate", "up")):
        counts = [sum(name.endswith(f".{part}_proj") for name in skip) for part in parts]
        assert len(set(counts)) == 1
    assert torch.equal(model(BATCHES[0]).logits, before) and result.skip_for(result.kl) == list(result.skipped)


def test_a_budget_is_met_where_the_mildest_group_flips_a_router():
    reference = moe("mixtral").eval()
    batch = torch.randint(0, 60, (4, 32), generator=torch.Generator().manual_seed(6))
    skip = fp8bridge.compare(stored(reference), reference, batch).skip_for(max_kl=6e-4)
    assert fp8bridge.compare(stored(reference, skip=skip), reference, batch).kl <= 6e-4


def test_a_budget_that_cannot_be_met_gives_the_least_that_can():
    reference = sharp()
    result = fp8bridge.compare(stored(reference), reference, batches=BATCHES)
    with pytest.raises(fp8bridge.Error, match="the least is") as caught:
        result.skip_for(max_kl=1e-9)
    least = float(re.search(r"the least is (\S+),", str(caught.value))[1])
    assert kl_of(reference, skip=result.skip_for(max_kl=1.01 * least)) == pytest.approx(least, rel=0.01)
    for call, message in (
        (result.skip_for, "one budget"),
        (lambda: result.skip_for(math.nan), "one budget"),
        (lambda: copy.copy(result).skip_for(1), "Call compare again"),
        (lambda: dataclasses.replace(result, layers=[]).skip_for(0), "No batch has called an FP8 layer"),
        (lambda: result.slow, "speed=True"),
        (lambda: fp8bridge.compare(stored(reference), reference), "Pass one of the two"),
        (lambda: fp8bridge.compare(stored(reference), reference, batches=[]), "batches is empty"),
        (lambda: fp8bridge.compare(stored(reference), reference, batches=BATCHES[0]), "Put it in a list"),
        (lambda: fp8bridge.compare(stored(reference), reference, BATCHES), "batch is a list"),
    ):
        with pytest.raises(fp8bridge.Error, match=message):
            call()


@torch.no_grad()
def test_models_that_have_run_compiled_are_measured_as_eager_ones():
    reference, graphs = mlp(64, 64, 64).eval(), []
    model, x = stored(reference, recipe="tensorwise"), data(8, 64)
    twin = copy.deepcopy(model)
    want = fp8bridge.compare(model, reference, x)

    def backend(graph, inputs):
        return lambda *args: graphs.append(graph) or graph(*args)

    for each in (model, reference):
        each.forward = torch.compile(lambda x, layers=each: layers[2](layers[1](layers[0](x))), backend=backend)
        each(x)
    got = fp8bridge.compare(model, reference, x)
    assert got.layers == want.layers and all(each.effect for each in got.layers)
    assert got.skip_for(max_error=0.9 * got.output_error) == want.skip_for(max_error=0.9 * got.output_error)

    for each in (model, twin):
        fp8bridge.prepare(each, calibration=[x / 4])
    graphs.clear()
    assert torch.equal(model(x), twin(x)) and graphs, "it is compiled again, with the new scales"


def test_a_forward_that_writes_to_its_input_leaves_the_batch_as_it_is():
    x, references = data(8, 64), [nn.Sequential(nn.SiLU(inplace), *mlp(64, 64, 64)) for inplace in (True, False)]
    got, want = (fp8bridge.compare(stored(each), each, x) for each in references)
    assert got == want
    assert got.skip_for(max_error=0.9 * got.output_error) == want.skip_for(max_error=0.9 * got.output_error)
    assert torch.equal(x, data(8, 64))


def test_a_loader_may_fill_one_buffer_again_and_again():
    reference, given, buffer = mlp(64, 64, 64), [data(8, 64, seed=seed) for seed in range(3)], torch.empty(8, 64)
    got = fp8bridge.compare(stored(reference), reference, batches=(buffer.copy_(each) for each in given))
    assert got == fp8bridge.compare(stored(reference), reference, batches=given)


def test_the_number_of_forwards_does_not_grow_with_the_layers():
    reference, calls = llama(num_hidden_layers=6), []
    model = stored(reference)
    for each in (model, reference):
        each.register_forward_pre_hook(lambda *_: calls.append(1))
    result = fp8bridge.compare(model, reference, batches=BATCHES)
    assert len(calls) == 2 * len(BATCHES)
    result.skip_for(max_kl=0.6 * result.kl)
    assert len(calls) <= 8 * len(BATCHES)


def on_ranks(sizes):
    reference = sharp()
    got = fp8bridge.compare(
        model := stored(reference, recipe="weight_only", mesh=mesh(**sizes)), reference, batches=BATCHES
    )
    want = fp8bridge.compare(stored(reference, recipe="weight_only"), reference, batches=BATCHES)
    assert got.kl == pytest.approx(want.kl, rel=1e-3)
    assert {each.name: each.effect for each in got.layers} == pytest.approx(
        {each.name: each.effect for each in want.layers}, rel=1e-2
    )
    assert got.skip_for(0.3 * want.kl) == want.skip_for(0.3 * want.kl)
    if "tp" in sizes:
        with pytest.raises(fp8bridge.Error, match="tensor or expert parallelism"):
            fp8bridge.compare(model, reference, BATCHES[0], speed=True)
    else:
        with Clock(reference, float_seconds=1 + dist.get_rank()).running():
            timed = fp8bridge.compare(model, reference, BATCHES[0], speed=True)
        assert [each.speedup for each in timed.layers] == pytest.approx([(1 + 2) / (0.5 + 0.5)] * 14), "both ranks' sum"


@pytest.mark.parametrize("dimension", ["dp_shard", "tp"])
def test_ranks_choose_what_one_process_does(two, dimension):
    two.run(on_ranks, {dimension: 2})


class Clock:
    """It moves only when a layer runs: a narrow one is slow in FP8, and any is slow in an FP8 backward."""

    def __init__(self, *models, float_seconds=1):
        self.now, self.tokens, self.float_seconds = 0.0, set(), float_seconds
        for name, each in (pair for model in models for pair in model.named_modules()):
            if isinstance(each, nn.Linear) or name == EXPERTS:
                each.register_forward_hook(lambda *call: self.tick(*call))

    def running(self):
        return mock.patch.object(speed, "time", mock.Mock(perf_counter=lambda: self.now))

    def tick(self, layer, args, out):
        is_fp8 = bool(fp8bridge.report(layer).converted)
        self.now += (2 if out.shape[-1] < 32 else 0.5) if is_fp8 else self.float_seconds
        self.tokens.add(args[0].shape[:-1])
        if out.requires_grad:
            out.register_hook(lambda grad: setattr(self, "now", self.now + (7.5 if is_fp8 else 1)))


@pytest.mark.parametrize(("mode", "wanted"), [("inference", [2, 2, 0.5]), ("train", [0.25, 0.25, 2 / 9.5])])
def test_each_distinct_layer_is_timed_with_its_real_tokens(mode, wanted):
    reference = mlp(64, 64, 64, 16)
    clock = Clock(model := stored(reference, mode=mode), reference)
    with (
        clock.running(),
        mock.patch.object(speed, "_paired", wraps=speed._paired) as timed,
    ):
        result = fp8bridge.compare(model, reference, data(3, 5, 64), speed=True)
    assert [each.speedup for each in sorted(result.layers, key=lambda each: each.name)] == pytest.approx(wanted)
    assert sorted(result.slow) == (["4"] if mode == "inference" else ["0", "2", "4"]) and "lose" in str(result)
    assert timed.call_count == 2 and clock.tokens == {(3, 5)}
    assert all(each.grad is None for each in (*model.parameters(), *reference.parameters()))


@pytest.mark.parametrize(("mode", "wanted"), [("inference", 2), ("train", 0.25)])
def test_experts_are_timed_too(mode, wanted):
    with Clock(model := stored(moe(), mode=mode), reference := moe()).running():
        result = fp8bridge.compare(model, reference, BATCHES[0], speed=True)
    assert {each.name: each.speedup for each in result.layers}[EXPERTS] == pytest.approx(wanted)
