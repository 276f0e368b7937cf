"""Whole models on every mesh, with different data on each replica."""

import functools

import pytest
import torch
import torch.distributed as dist
from ranks import device, mesh, values
from sharded_checks import WHOLE_MODEL, assert_each_parameter_trains, assert_llama_matches, both, replica
from support import EVERY, STORED, TRAINED, error, flux, flux_loss, label, llama, shallow_llama, tokens

import fp8bridge

pytestmark = pytest.mark.expects_warning("cut its blocks", "The same recipe runs on fp8bridge's")

FEW = [TRAINED[0], TRAINED[2], TRAINED[4], STORED[0], STORED[5]]
SIX_HEADS = functools.partial(
    shallow_llama, hidden_size=96, intermediate_size=192, num_attention_heads=6, num_key_value_heads=3
)


def llama_matches(options, sizes, build=llama):
    model = fp8bridge.prepare(build().to(device()), mesh=mesh(**sizes), **options)
    assert model.lm_head.weight is model.model.embed_tokens.weight or not model.config.tie_word_embeddings
    assert_llama_matches(model, options, sizes, build)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    assert_each_parameter_trains(model, optimizer, optimizer.step)


@pytest.mark.parametrize("sizes", [{"dp_shard": 2}, {"tp": 2}], ids=str)
@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.pairwise(quick=6)
def test_a_llama_on_two_ranks(two, options, sizes):
    two.run(llama_matches, options, sizes)


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.pairwise(quick=1)
def test_a_llama_on_fsdp_and_tp(four, options):
    four.run(llama_matches, options, {"dp_shard": 2, "tp": 2})


@pytest.mark.parametrize("name", ["dp_shard", "dp_replicate", "cp", "tp"])
@pytest.mark.parametrize("options", FEW, ids=label)
@pytest.mark.pairwise(quick=0)
def test_a_llama_on_three_ranks(three, options, name):
    three.run(llama_matches, options, {name: 3}, SIX_HEADS)


@pytest.mark.parametrize(
    "sizes",
    [
        {"dp_shard": 2, "cp": 2, "tp": 1},
        {"dp_replicate": 2, "tp": 2},
        {"dp_replicate": 2, "dp_shard": 1, "tp": 2},
        {"cp": 2, "tp": 2},
    ],
    ids=str,
)
@pytest.mark.sweep
def test_a_llama_on_the_other_meshes(four, sizes):
    for options in (TRAINED[2], STORED[5]):
        four.run(llama_matches, options, sizes, functools.partial(shallow_llama, tie_word_embeddings=False))


@pytest.mark.covers("HSDP")
@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.pairwise(quick=2)
def test_a_llama_on_hsdp(four, options):
    four.run(llama_matches, options, {"dp_replicate": 2, "dp_shard": 2}, shallow_llama)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dp_shard", "tp"])
@pytest.mark.parametrize("options", EVERY, ids=label)
def test_a_llama_on_one_gpu(one_card, options, name):
    one_card.run(llama_matches, options, {name: one_card.size})


def qwen3():
    """Its norms of queries and keys see only one rank's heads."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    return Qwen3ForCausalLM(Qwen3Config(**sizes, head_dim=16, num_hidden_layers=1, vocab_size=131))


def with_a_plan_of_ones_own():
    plan = {"*.[qkv]_proj": "colwise", "*.o_proj": "rowwise", "*.embed_tokens": "rowwise"}
    assert_llama_matches(
        fp8bridge.prepare(qwen3(), mesh=mesh(tp=2), tp_plan=plan, **STORED[0]), STORED[0], {"tp": 2}, qwen3
    )


def through_wrappers():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = llama()
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    layers = fp8bridge.report(fp8bridge.prepare(torch.compile(model), mesh=mesh(tp=2))).layers
    assert len(layers) == 14 and all("Shard" in layer.placement for layer in layers)


def test_the_own_plan_is_found_through_wrappers(two):
    two.run(through_wrappers)


def test_norms_between_split_layers(two, four):
    two.run(with_a_plan_of_ones_own)
    two.run(llama_matches, STORED[0], {"tp": 2}, qwen3)
    four.run(llama_matches, STORED[0], {"dp_shard": 2, "tp": 2}, qwen3)


def flux_matches(options):
    sharded, whole = both(flux(), options)
    flux_loss(sharded, dist.get_rank()).backward()
    (sum(flux_loss(whole, seed) for seed in range(2)) / 2).backward()
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        assert ours.grad is None or error(values(ours.grad), theirs.grad) < WHOLE_MODEL
    with torch.no_grad():
        assert error(flux_loss(sharded, 7), flux_loss(whole, 7)) < WHOLE_MODEL


@pytest.mark.parametrize("options", EVERY, ids=label)
@pytest.mark.pairwise(quick=2)
def test_a_diffusers_transformer(two, options):
    two.run(flux_matches, options)


def from_meta(options, sizes):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    build = functools.partial(shallow_llama, tie_word_embeddings=False)
    with torch.device("meta"):
        model = build()
    fp8bridge.prepare(model, mesh=mesh(**sizes), **options)
    assert all(each.is_meta for each in model.parameters())
    model.to_empty(device="cpu")
    set_model_state_dict(model, build().state_dict(), options=StateDictOptions(full_state_dict=True))
    model.model.rotary_emb = build().model.rotary_emb
    assert_llama_matches(model, options, sizes, build)


@pytest.mark.parametrize("options", [*FEW, STORED[1], STORED[3]], ids=label)
@pytest.mark.parametrize("sizes", [{"dp_shard": 4}, {"dp_shard": 2, "tp": 2}], ids=str)
@pytest.mark.pairwise(quick=2)
def test_preparing_on_the_meta_device(four, options, sizes):
    four.run(from_meta, options, sizes)


def with_everything(options, sizes, extra):
    """The gradients of two accumulated batches are those of a plain run on the same mesh."""

    def gradients(model):
        for step in range(2):
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(step == 1 or extra is None)
            batch = tokens(2, 8, 2 * replica(sizes)[0] + step)
            model(batch, labels=batch, use_cache=False).loss.backward()
        return torch.cat([values(each.grad).flatten() for each in model.parameters() if each.grad is not None])

    model, plain = (fp8bridge.prepare(llama(), mesh=mesh(**sizes), **options) for _ in range(2))
    if "checkpoint" in extra:
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in extra})
    if "compile" in extra:
        torch.compiler.reset()
        for block in model.model.layers:
            block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1):  # the blocks must share one graph
        got, extra = gradients(model), None
    assert error(got, gradients(plain)) < WHOLE_MODEL


@pytest.mark.parametrize("extra", ["checkpoint", "reentrant checkpoint"])
@pytest.mark.parametrize("options", FEW, ids=label)
@pytest.mark.pairwise(quick=0)
def test_checkpointing_with_accumulation(four, options, extra):
    four.run(with_everything, options, {"dp_shard": 2, "tp": 2}, extra)


@pytest.mark.parametrize(
    ("options", "name"), [(TRAINED[1], "dp_shard"), (TRAINED[2], "tp"), (STORED[1], "tp")], ids=str
)
@pytest.mark.sweep
def test_compiled_blocks(two, options, name):
    two.run(with_everything, options, {name: 2}, "compile")


@pytest.mark.sweep
def test_compiled_and_checkpointed_on_two_dimensions(four):
    four.run(with_everything, TRAINED[0], {"dp_shard": 2, "tp": 2}, "compile checkpoint")
