"""Calibration, `kv_cache=` and `compare` leave no trace, count no padding, and refuse a bad batch on all ranks."""

import copy
import random

import families
import numpy as np
import pytest
import torch
import torch.distributed as dist
from expert_checks import moe
from ranks import mesh
from support import data, error, llama, mlp, tokens
from torch import nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader

import fp8bridge

pytestmark = pytest.mark.expects_warning("has no tokenizer", "The same recipe runs on fp8bridge's")

STATIC = {"mode": "inference", "recipe": "tensorwise"}
IDS = tokens(4, 12).clamp(min=2)
PADDED = {"input_ids": pad(IDS, (0, 8)), "attention_mask": pad(torch.ones_like(IDS), (0, 8))}


def stored():
    return fp8bridge.prepare(llama().eval(), mode="inference")


USES = {
    "native": lambda given, _: fp8bridge.prepare(llama(), calibration=given, **STATIC),
    "modelopt": lambda given, _: fp8bridge.prepare(llama(), "modelopt", calibration=given, **STATIC),
    "kv_cache": lambda given, folder: fp8bridge.export(stored(), folder, kv_cache=given),
    "compare": lambda given, _: fp8bridge.compare(stored(), llama(), batches=given),
}


@pytest.mark.parametrize("use", USES)
def test_batches_caches_and_random_states_stay_as_they_were(use, tmp_path):
    cache = llama().eval()(IDS, use_cache=True).past_key_values  # with gradients, so its tensors are no leaves

    def batches():
        states.append((torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()))
        random.random(), np.random.rand()
        for ids in DataLoader(IDS, batch_size=4, shuffle=True):
            yield {"input_ids": ids, "cache": cache}

    states = []
    USES[use](batches(), tmp_path)
    assert cache.get_seq_length() == 12 and torch.equal(states[0][0], torch.get_rng_state())
    assert states[0][1] == random.getstate() and (states[0][2] == np.random.get_state()[1]).all()


def with_a_loud_pad_token(model):
    model.get_input_embeddings().weight.data[0, :2] = 30
    if block := getattr(model.get_decoder(), "layers", [None])[0]:
        for layer in (block.self_attn.k_proj, block.self_attn.v_proj):
            layer.weight.data[0, :2] = 1
    return model.eval()


def input_scales(model):
    return {key: float(each) for key, each in fp8bridge.export_tensors(model) if key.endswith("input_scale")}


@pytest.mark.parametrize("backend", ["native", "modelopt"])
@pytest.mark.parametrize("build", [llama, lambda: moe("qwen3_moe")], ids=["dense", "experts"])
def test_padding_sets_no_input_scale(backend, build):
    def scales(given):
        return input_scales(fp8bridge.prepare(with_a_loud_pad_token(build()), backend, calibration=given, **STATIC))

    want = scales([IDS])
    assert want and scales([PADDED["input_ids"]]) != pytest.approx(want, rel=1e-3)
    for given in ([PADDED], [tuple(PADDED.values())], lambda model: model(**PADDED)):
        assert scales(given) == pytest.approx(want, rel=1e-3)


def test_the_encoders_padding_is_not_taken_for_the_decoders():
    def scales(batch):
        model, decoded = (
            with_a_loud_pad_token(families.build("t5")),
            {"decoder_input_ids": tokens(4, 20).clamp(min=2)},
        )
        return input_scales(fp8bridge.prepare(model, calibration=[batch | decoded], **STATIC))

    assert scales(PADDED) == pytest.approx(scales({"input_ids": IDS}), rel=1e-3)


def test_padding_sets_no_cache_scale(tmp_path):
    from safetensors.torch import load_file

    def scales(batch):
        fp8bridge.export(
            fp8bridge.prepare(with_a_loud_pad_token(llama()), mode="inference"), tmp_path, kv_cache=[batch]
        )
        tensors = load_file(next(tmp_path.glob("*.safetensors")))
        return {key: float(each) for key, each in tensors.items() if key.endswith(("k_scale", "v_scale"))}

    want = scales(IDS)
    assert len(want) == 4 and scales(PADDED) == pytest.approx(want, rel=1e-3) != scales(PADDED["input_ids"])


class Variational(nn.Sequential):
    def forward(self, x):
        return self[2](self[0](x) + torch.randn(len(x), 64))


def test_compare_gives_both_models_the_same_random_numbers():
    reference, x = Variational(*mlp(64, 64, 64)), data(256, 64)
    model = fp8bridge.prepare(copy.deepcopy(reference), mode="inference")
    compared, outputs = fp8bridge.compare(model, reference, x), []
    for each in (model, reference):
        with torch.random.fork_rng([]):
            outputs.append(each(x))
    assert compared.output_error == pytest.approx(error(*outputs), rel=1e-3)


def with_a_fault_on_one_rank(fault):
    model, batch = fp8bridge.prepare(llama(), mesh=mesh(), **STATIC), {"input_ids": IDS}
    want, is_odd = model(IDS).logits, dist.get_rank() == 1
    given = {
        "in the first layer": [batch, {"input_ids": IDS + 1000 * is_odd}],
        "in a block": [batch | {"position_ids": torch.arange(5 if is_odd else 12)[None]}],
        "after the last block": [batch | {"labels": IDS + 1000 * is_odd}, batch],
        "one more forward": lambda model: [model(IDS) for _ in range(1 + is_odd)],
    }
    with pytest.raises(fp8bridge.Error, match=r"calibration (raised|runs more)"):
        fp8bridge.prepare(model, calibration=given[fault], **STATIC)
    assert torch.equal(model(IDS).logits, want)
    whole = fp8bridge.prepare(fp8bridge.prepare(llama(), **STATIC), calibration=[IDS], **STATIC)
    assert error(fp8bridge.prepare(model, calibration=[IDS], **STATIC)(IDS).logits, whole(IDS).logits) < 1e-4


@pytest.mark.parametrize("fault", ["in the first layer", "in a block", "after the last block", "one more forward"])
def test_a_batch_that_fails_on_one_rank_is_refused_on_all(two, fault):
    two.run(with_a_fault_on_one_rank, fault)
