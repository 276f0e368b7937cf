"""A state dict with FP8 weights that goes straight to safetensors comes back from the matching loader."""

import pytest
import torch
from expert_checks import moe
from published_files import pretrained
from ranks import mesh
from safetensors import safe_open
from safetensors import torch as safetensors
from support import (
    STORED,
    data,
    error,
    flux,
    flux_loss,
    held_bytes,
    label,
    llama,
    mlp,
    tokens,
    unet,
    unet_loss,
)
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization import Float8WeightOnlyConfig, quantize_

import fp8bridge

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
X = tokens(2, 9)


@pytest.mark.parametrize("options", STORED, ids=label)
@pytest.mark.parametrize("build", [llama, lambda seed: moe(seed=seed)], ids=["dense", "experts"])
@pytest.mark.pairwise(quick=4)
def test_codes_come_back_exactly(build, options, tmp_path):
    def stored(seed):
        return fp8bridge.prepare(build(seed).bfloat16(), **options, include="lm_head")

    model, path = stored(0), tmp_path / "model.safetensors"
    safetensors.save_model(model, path, {"mine": "kept"})
    assert path.stat().st_size < 1.1 * sum(map(held_bytes, model.parameters()))
    assert safe_open(path, "pt").metadata()["mine"] == "kept"
    for load in (safetensors.load_model, fp8bridge.load):
        load(other := stored(1), path)
        assert torch.equal(other(X).logits, model(X).logits)
    safetensors.load_model(floats := build(1).bfloat16(), path)
    assert all(torch.equal(each, model.get_parameter(name)) for name, each in floats.named_parameters())


def test_convolutions_and_bytes(tmp_path):
    model, other = (fp8bridge.prepare(unet(seed), mode="inference", include="*conv*") for seed in range(2))
    safetensors.save_file(model.state_dict(), tmp_path / "file")
    for state in (safetensors.load_file(tmp_path / "file"), safetensors.load(safetensors.save(model.state_dict()))):
        other.load_state_dict(unet(2).state_dict())
        other.load_state_dict(state)
        assert torch.equal(unet_loss(other), unet_loss(model))


def test_a_name_that_the_scales_need_is_refused(tmp_path):
    weight = fp8bridge.prepare(torch.nn.Linear(8, 8), mode="inference").weight
    with pytest.raises(fp8bridge.Error, match="weight_scale, which is taken"):
        safetensors.save_file({"weight": weight, "weight_scale": torch.ones(1)}, tmp_path / "file")
    assert not list(tmp_path.iterdir())


def test_torchaos_all_gather_weights(tmp_path):
    def converted(model):
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        return convert_to_float8_training(model, config=config)

    fp8bridge.patch()
    model, want = converted(llama()), llama().state_dict()
    model.save_pretrained(tmp_path / "pretrained")
    fp8bridge.save(model, tmp_path / "checkpoint")
    fp8bridge.load(resumed := converted(llama(1)), tmp_path / "checkpoint")
    safetensors.save_model(model, tmp_path / "file")
    safetensors.load_model(read := converted(llama(1)), tmp_path / "file")
    for each in (pretrained(tmp_path / "pretrained"), resumed, read):
        assert all(torch.equal(tensor, want[name]) for name, tensor in each.state_dict().items())
    converted(flux()).save_pretrained(tmp_path / "flux")
    assert flux_loss(type(flux()).from_pretrained(tmp_path / "flux"), 0) == flux_loss(flux(), 0)


def test_save_pretrained_of_weights_that_torchao_has_made(tmp_path):
    fp8bridge.patch()
    model, denoiser = llama(tie_word_embeddings=False), flux()
    for each, name in ((model, "llama"), (denoiser, "flux")):
        quantize_(each, Float8WeightOnlyConfig(set_inductor_config=False))
        each.save_pretrained(tmp_path / name)
    assert error(pretrained(tmp_path / "llama")(X).logits, model(X).logits) < 1e-5
    assert error(flux_loss(type(denoiser).from_pretrained(tmp_path / "flux"), 0), flux_loss(denoiser, 0)) < 1e-5


def sharded_all_gather_weights_resume(folder):
    from torch.distributed.fsdp import fully_shard
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    def start(seed):
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = fully_shard(convert_to_float8_training(mlp(32, 64, 32, seed=seed), config=config), mesh=mesh())
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        (loss := model(data(16, 32)).square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        precompute_float8_dynamic_scale_for_fsdp(model)
        return loss.item()

    fp8bridge.patch()
    first, second = start(0), start(1)
    step(*first), step(*second)
    fp8bridge.save(first[0], folder, optimizer=first[1])
    fp8bridge.load(second[0], folder, optimizer=second[1])
    assert [step(*second), step(*second)] == [step(*first), step(*first)]


def test_a_checkpoint_of_sharded_all_gather_weights(two, tmp_path):
    two.run(sharded_all_gather_weights_resume, tmp_path)


def test_a_float_model_reads_the_values_and_its_own_file_has_no_stale_note(tmp_path):
    from accelerate import load_checkpoint_in_model

    model, x = fp8bridge.prepare(mlp(32, 32), mode="inference"), data(4, 32)
    safetensors.save_model(model, path := str(tmp_path / "fp8.safetensors"))
    load_checkpoint_in_model(floats := mlp(32, 32, seed=1), path)
    safetensors.save_file(floats.state_dict(), tmp_path / "floats", safe_open(path, "pt").metadata())
    for state in (safetensors.load_file(tmp_path / "floats"), safetensors.load(safetensors.save(model.state_dict()))):
        (other := mlp(32, 32, seed=2)).load_state_dict(state)
        assert error(other(x), model(x)) < 1e-5
