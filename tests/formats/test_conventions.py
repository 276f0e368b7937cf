"""Every published convention, dense and with experts, whole and on ranks, against the file's own codes and values."""

import pytest
import torch
import torch.distributed as dist
from published_files import CONVENTIONS, FLOAT_LAYER, build, logits, on_meta, pretrained, write
from ranks import mesh, values
from support import error, tokens

import fp8bridge
from fp8bridge.tensor.wrappers import is_fp8, unpack


@pytest.fixture
def root(tmp_path, width, family, convention):
    write(build(family, width), convention, tmp_path)
    return tmp_path


def has_the_files_codes(model, root):
    wanted = {name: each for name, each in pretrained(root / "codes").named_parameters() if "_proj" in name}
    del wanted[f"{FLOAT_LAYER}.weight"]
    wholes = {name: getattr(each, "full_tensor", each.detach)() for name, each in model.state_dict().items()}
    stored = {name: unpack(each).codes.reshape(each.shape) for name, each in wholes.items() if is_fp8(each)}
    assert stored.keys() == wanted.keys()
    for name, codes in stored.items():
        assert torch.equal(codes.view(torch.uint8), wanted[name].to(codes.dtype).view(torch.uint8)), name
    assert "file keeps it in float" in fp8bridge.report(model).skipped[FLOAT_LAYER]


def with_lora(model):
    from peft import LoraConfig, inject_adapter_in_model

    targets = r".*(q_proj|o_proj|mlp\.down_proj)"
    return inject_adapter_in_model(LoraConfig(r=4, target_modules=targets), model)


def lora_gradients(model):
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    model(tokens(2, 9), labels=tokens(2, 9)).loss.backward()
    assert trained and all("lora_" in name for name in trained)
    return torch.cat([values(each.grad).flatten() for each in trained.values()])


def seeded_lora(model):
    for seed, (name, each) in enumerate(with_lora(model).named_parameters()):
        if "lora_" in name:
            each.data = torch.randn(each.shape, generator=torch.Generator().manual_seed(seed)) / 10
    return model


def is_the_twin(model, root):
    has_the_files_codes(model, root)
    assert error(logits(model), logits(pretrained(root / "twin"))) < 1e-4


def on_ranks(root):
    size, twin = dist.get_world_size(), pretrained(root / "twin")
    model = fp8bridge.prepare(on_meta(root / "twin"), mesh=mesh(dp_shard=size), mode="inference")
    fp8bridge.load(model, root / "fp8")
    is_the_twin(model, root)
    fp8bridge.save(model, root / f"checkpoint{size}")
    model.save_pretrained(root / f"saved{size}")

    model = seeded_lora(pretrained(root / "fp8", quantization_config=fp8bridge.Fp8Config()))
    fp8bridge.prepare(model, mesh=mesh(dp_shard=size))
    assert error(lora_gradients(model), lora_gradients(seeded_lora(twin))) < 1e-3


@pytest.mark.parametrize("ranks", ["two", "three"])
@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("width", [128, 192, 576])
@pytest.mark.pairwise(quick=3)
@pytest.mark.expects_warning("will be float")
def test_a_file_keeps_its_codes_and_its_values(request, root, ranks):
    model, twin = pretrained(root / "fp8", quantization_config=fp8bridge.Fp8Config()), pretrained(root / "twin")
    is_the_twin(model, root)
    fp8bridge.save(model, root / "checkpoint1")
    model.save_pretrained(root / "saved1")
    assert error(lora_gradients(seeded_lora(model)), lora_gradients(seeded_lora(pretrained(root / "twin")))) < 1e-3

    (group := request.getfixturevalue(ranks)).run(on_ranks, root)
    for size in (1, group.size):
        model = fp8bridge.prepare(on_meta(root / "twin"), mode="inference", skip=FLOAT_LAYER)
        fp8bridge.load(model, root / f"checkpoint{size}")
        assert all(torch.equal(values(each), twin.get_parameter(name)) for name, each in model.named_parameters())
        assert error(logits(pretrained(root / f"saved{size}")), logits(twin)) < 1e-5
