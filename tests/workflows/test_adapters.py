"""PEFT's adapters on stored weights: under tensor parallelism, with heads, and in checkpoints."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from expert_checks import twin_of
from peft import LoHaConfig, LoraConfig, PeftModel, get_peft_model
from ranks import mesh, values
from support import error, flux, flux_loss, llama, shallow_llama, tokens

import fp8bridge
from fp8bridge._torch import fsdp
from fp8bridge.tensor.wrappers import is_fp8


def adapted(model, **options):
    torch.manual_seed(1)
    targets = ["q_proj", "v_proj", "o_proj", "down_proj"]
    return get_peft_model(model, LoraConfig(r=4, lora_alpha=16, **{"target_modules": targets} | options))


def stored(model, **options):
    return fp8bridge.prepare(model, mode="inference", **options)


def train(model, steps=8):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.5, foreach=True)
    for step in range(steps):
        model(tokens(2, 9, step), labels=tokens(2, 9, step)).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def logits(model):
    return model(tokens(2, 9)).logits


def trains_as_one_process(sizes, adapter_first, folder):
    over, whole = mesh(**sizes), train(adapted(stored(shallow_llama())))
    if adapter_first:
        model = stored(adapted(shallow_llama()), mesh=over)
    else:
        model = stored(adapted(stored(shallow_llama(), mesh=over[list(sizes)[-1]])), mesh=over)
    assert error(logits(train(model)), logits(whole)) < 1e-4 < error(logits(stored(shallow_llama())), logits(whole))
    if hasattr(model, "reshard"):
        model.reshard()
    model.save_pretrained(folder / str(dist.get_rank()), save_embedding_layers=False)
    dist.barrier()
    assert error(logits(PeftModel.from_pretrained(stored(shallow_llama()), folder / "0")), logits(whole)) < 1e-4
    again = PeftModel.from_pretrained(stored(shallow_llama(), mesh=over[list(sizes)[-1]]), folder / "0")
    assert error(logits(again), logits(whole)) < 1e-4


@pytest.mark.parametrize("adapter_first", [False, True])
@pytest.mark.parametrize(
    "sizes", [{"tp": 2}, {"data_parallel": 2, "tensor_parallel": 2}, {"dp_shard": 2, "tp": 2}], ids="+".join
)
@pytest.mark.pairwise(quick=1)
def test_lora_under_tensor_parallelism(request, tmp_path, sizes, adapter_first):
    request.getfixturevalue("two" if len(sizes) == 1 else "four").run(
        trains_as_one_process, sizes, adapter_first, tmp_path
    )


def refusals():
    with pytest.raises(fp8bridge.Error, match="Attach the adapter first"):
        adapted(stored(llama(), mesh=mesh(dp_shard=2, tp=2)), init_lora_weights="pissa")
    with pytest.raises(fp8bridge.Error, match="only plain LoRA"):
        adapted(stored(llama(), mesh=mesh(dp_shard=2, tp=2)["tp"]), use_dora=True)
    with pytest.raises(fp8bridge.Error, match="without DoRA"):
        stored(adapted(llama(), use_dora=True), mesh=mesh(dp_shard=2, tp=2))


def test_what_tensor_parallelism_cannot_take_is_refused(four):
    four.run(refusals)


def flux_by_its_own_plan():
    for options in ({"mode": "inference"}, {"mode": "inference", "recipe": "rowwise"}):
        model, whole = (fp8bridge.prepare(flux(), mesh=over, **options) for over in (mesh(tp=2), None))
        assert values(model.single_transformer_blocks[0].proj_out.weight).equal(
            whole.single_transformer_blocks[0].proj_out.weight.dequantize()
        )
        losses = [flux_loss(each, 0) for each in (model, whole)]
        assert error(*losses) < (1e-5 if len(options) == 1 else 1e-2)
    model, whole = (stored(flux(), mesh=over) for over in (mesh(tp=2), None))
    for each in (model, whole):
        flux_loss(each, 0).backward()
    pairs = zip(model.parameters(), whole.parameters(), strict=True)
    assert (
        error(
            *map(
                torch.cat,
                zip(
                    *((values(a.grad).flatten(), b.grad.flatten()) for a, b in pairs if b.grad is not None), strict=True
                ),
            )
        )
        < 1e-4
    )


def test_fluxs_own_plan(two):
    two.run(flux_by_its_own_plan)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}], ids=str
)
def test_variants_of_lora(options):
    model = adapted(base := stored(llama()), **options)
    assert is_fp8(base.model.layers[0].self_attn.q_proj.base_layer.weight)
    assert error(logits(model), logits(stored(llama()))) < (
        1e-5 if "use_dora" in options else 0.05
    )  # the rest is rounded
    twin = twin_of(model, adapted(llama(), **options))
    assert error(logits(train(model, 2)), logits(train(twin, 2))) < 1e-4


def test_a_reward_models_head_stays_trainable():
    config = llama(num_labels=1, pad_token_id=0).config
    floats = transformers.LlamaForSequenceClassification(config)
    model = stored(copy.deepcopy(floats))
    assert "trainable" in fp8bridge.report(model).skipped["score"]
    pair = [adapted(each, task_type="SEQ_CLS") for each in (twin_of(model, floats), model)]
    for each in pair:
        each(tokens(2, 9)).logits.sum().backward()
    assert error(*(each.score.modules_to_save.default.weight.grad for each in pair)) < 1e-5


def test_a_head_that_is_the_only_linear_layer_is_stored():
    model = torch.nn.ModuleDict({"features": torch.nn.Conv2d(3, 8, 1), "classifier": torch.nn.Linear(8, 4)})
    assert fp8bridge.report(stored(model)).converted == ["classifier"]


def test_what_a_model_keeps_in_fp32_is_not_stored():
    config = transformers.T5Config(vocab_size=8, d_model=32, d_ff=32, num_layers=1)
    name = "encoder.block.0.layer.1.DenseReluDense.wo"
    assert "fp32" in fp8bridge.report(stored(transformers.T5EncoderModel(config))).skipped[name]
    assert name in fp8bridge.report(stored(transformers.T5EncoderModel(config), include="*.wo")).converted


def test_a_checkpoint_without_the_stored_weights(tmp_path):
    model = train(adapted(stored(llama())), 2)
    fp8bridge.save(model, tmp_path / "whole")
    fp8bridge.save(model, tmp_path / "adapter", stored_weights=False)
    whole, small = (
        sum(each.stat().st_size for each in (tmp_path / n).glob("*.safetensors")) for n in ("whole", "adapter")
    )
    assert whole - small > sum(each.bytes for each in fp8bridge.report(model).layers)
    fp8bridge.load(resumed := adapted(stored(llama())), tmp_path / "adapter")
    assert torch.equal(logits(resumed), logits(model))
    with pytest.raises(fp8bridge.Error, match="Load the base model first"):
        fp8bridge.load(resumed.to("meta"), tmp_path / "adapter")


def knows_its_base(folder, saved_on, loaded_on):
    def base(sizes, seed=0, **options):
        return stored(adapted(llama(seed), init_lora_weights=False), mesh=sizes and mesh(**sizes), **options)

    model = base(saved_on)
    folder = folder if saved_on else folder / str(dist.get_rank())
    fp8bridge.save(model, folder, stored_weights=False)
    folder = folder if saved_on else folder.parent / "0"
    dist.barrier()
    for name, each in (same := base(loaded_on)).named_parameters():
        if "lora_" in name:
            each.detach().zero_()
    fp8bridge.load(same, folder)
    assert error(logits(same), logits(model)) < 1e-5
    merged = stored(
        adapted(train(adapted(stored(llama())), 1).merge_and_unload()), mesh=loaded_on and mesh(**loaded_on)
    )
    for other in (base(loaded_on, seed=1), merged):
        before = logits(other)
        with pytest.raises(fp8bridge.Error, match="Load the base model that it was trained on"):
            fp8bridge.load(other, folder)
        assert torch.equal(logits(other), before)


@pytest.mark.parametrize(
    ("saved_on", "loaded_on"), [(None, {"dp_shard": 2}), ({"dp_shard": 2}, {"tp": 2}), ({"dp_replicate": 2}, None)]
)
def test_a_checkpoint_without_the_stored_weights_knows_its_base(two, tmp_path, saved_on, loaded_on):
    two.run(knows_its_base, tmp_path, saved_on, loaded_on)


def attached_after_fsdp(sizes, mode, options, folder):
    over, ranks = mesh(**sizes), dist.get_world_size() // sizes.get("tp", 1)
    whole, model = (
        fp8bridge.prepare(shallow_llama(tie_word_embeddings=False), mesh=m, mode=mode) for m in (None, over)
    )
    logits(model)
    whole = adapted(whole, **options)
    torch.manual_seed(1 + dist.get_rank())  # the first rank's values count
    model = get_peft_model(model, copy.deepcopy(whole.peft_config["default"]))
    own = dist.get_rank() // sizes.get("tp", 1)
    for each, parts in ((whole, range(ranks)), (model, [own])):
        optimizer = torch.optim.SGD([p for p in each.parameters() if p.requires_grad], 0.2, 0.9, foreach=True)
        for step in range(3):
            for ids in (tokens(2, 9, 10 * step + 2 * part + half) for part in parts for half in range(2)):
                (each(ids, labels=ids).loss / len(parts)).backward()
            optimizer.step()
            optimizer.zero_grad()
    bound = 1e-4 if mode == "inference" else 0.03  # in training, a changed last bit flips an input's code
    assert (
        error(logits(model), logits(whole))
        < bound
        < 0.1
        < error(logits(shallow_llama(tie_word_embeddings=False)), logits(whole))
    )
    fp8bridge.save(model, folder, optimizer=optimizer)
    fp8bridge.load(whole, folder)
    assert error(logits(model), logits(whole)) < 1e-5
    if "modules_to_save" not in options:
        assert error(logits(model.merge_and_unload()), logits(whole.merge_and_unload())) < bound


@pytest.mark.parametrize(
    ("sizes", "mode", "options"),
    [
        ({"dp_shard": 2}, "inference", {}),
        ({"dp_shard": 2}, "train", {}),
        ({"dp_shard": 2}, "inference", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ({"dp_shard": 2}, "inference", {"init_lora_weights": "pissa"}),
        ({"dp_replicate": 2}, "inference", {}),
        ({"dp_replicate": 2, "dp_shard": 2}, "inference", {}),
        ({"dp_shard": 2, "tp": 2}, "inference", {}),
    ],
    ids=str,
)
@pytest.mark.pairwise(quick=2)
def test_an_adapter_after_fsdp_trains_as_one_process(request, tmp_path, sizes, mode, options):
    request.getfixturevalue("two" if len(sizes) == 1 else "four").run(
        attached_after_fsdp, sizes, mode, options, tmp_path
    )


def merged_after_a_forward(adapter_first, merge):
    def build(over):
        model, options = llama(tie_word_embeddings=False), {"target_modules": ["lm_head"], "init_lora_weights": False}
        if adapter_first:
            return fp8bridge.prepare(adapted(model, **options), mesh=over)
        return adapted(fp8bridge.prepare(model, mesh=over), **options)

    heads = []
    for model in (build(mesh()), build(None)):
        logits(model)
        inner = model.get_base_model()
        getattr(inner.lm_head if merge == "merge" else model, merge)()
        fsdp.reshard(model)
        heads.append(values(inner.lm_head.weight))
    assert error(*heads) < 1e-6 and error(heads[0], llama(tie_word_embeddings=False).lm_head.weight) > 0.1


@pytest.mark.parametrize("merge", ["merge", "merge_adapter", "merge_and_unload"])
@pytest.mark.parametrize("adapter_first", [False, True])
def test_a_merge_reaches_the_shards_that_a_forward_has_left_gathered(two, adapter_first, merge):
    two.run(merged_after_a_forward, adapter_first, merge)


def a_second_adapter_beside_a_sharded_one():
    config = LoHaConfig(target_modules=["q_proj"], init_weights=False)
    model = stored(get_peft_model(llama(), config), mesh=mesh())
    torch.manual_seed(dist.get_rank())
    model.add_adapter("second", config)
    model.set_adapter("second")
    ids = tokens(2, 9, dist.get_rank())
    model(ids, labels=ids).loss.backward()
    own = torch.cat([torch.cat([p, p.grad]).flatten() for name, p in model.named_parameters() if "second" in name])
    dist.all_gather(both := [torch.empty_like(own) for _ in range(2)], own.detach())
    assert torch.equal(*both) and own.all()


def test_a_second_adapter_beside_a_sharded_one(two):
    two.run(a_second_adapter_beside_a_sharded_one)


@pytest.mark.parametrize("order", ["prepare first", "adapter first"])
@pytest.mark.parametrize("backend", ["native", "torchao", "modelopt"])
def test_a_copy_in_modules_to_save_is_float_and_trains(backend, order):
    def adapted(model):
        return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["down_proj"]))

    def gradient(model):
        model(tokens(4, 16), labels=tokens(4, 16)).loss.backward()
        return model.base_model.model.model.layers[0].mlp.down_proj.modules_to_save["default"].weight.grad

    def prepared(model):
        return fp8bridge.prepare(model, backend, mode="inference")

    model = adapted(prepared(llama())) if order == "prepare first" else prepared(adapted(llama()))
    assert error(gradient(model), gradient(adapted(llama()))) < 0.2
    copies = {name: why for name, why in fp8bridge.report(model).skipped.items() if "modules_to_save" in name}
    assert len(copies) == 2 and all("PEFT trains" in why for why in copies.values())
    merged = model.merge_and_unload().model.layers[0].mlp
    assert is_fp8(merged.up_proj.weight) and not is_fp8(merged.down_proj.weight)
