"""MXFP4 experts by every way in, against a float twin whose values are worked out here."""

import copy
import json

import pytest
import torch
from expert_checks import deepseek_v4, moe
from published_files import edit, edit_config, logits, on_meta, pretrained, written
from ranks import mesh, values
from safetensors.torch import load_file
from support import error

import fp8bridge
from fp8bridge import Fp8Config

pytestmark = pytest.mark.expects_warning("of the weights are in FP8", "The export has no tokenizer")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def packed(shape):
    nibbles = torch.randint(16, shape, dtype=torch.uint8)
    exponents = torch.randint(119, 123, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    floats = torch.cat([E2M1, -E2M1])[nibbles.long()] * 2.0 ** (exponents - 127.0).repeat_interleave(32, -1)
    return floats, nibbles[..., ::2] | nibbles[..., 1::2] << 4, exponents


def write(family, root):
    torch.manual_seed(0)
    model = moe(family, intermediate_size=96) if family == "gpt_oss" else deepseek_v4()
    model.save_pretrained(root / "twin"), model.save_pretrained(root / "fp4")
    twin, file = (load_file(root / "twin" / "model.safetensors") for _ in range(2))
    for key in [key for key in twin if ".experts." in key and not key.endswith("bias")]:
        if family == "gpt_oss":
            floats, codes, file[f"{key}_scales"] = packed(file.pop(key).mT.shape)
            twin[key], file[f"{key}_blocks"] = floats.mT, codes.unflatten(2, (-1, 16))
        else:
            twin[key], codes, scale = packed(file[key].shape)
            file[key], file[key.removesuffix("weight") + "scale"] = (
                codes.view(torch.int8),
                scale.view(torch.float8_e8m0fnu),
            )
    edit(root / "twin", lambda _: twin), edit(root / "fp4", lambda _: file)
    hub = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    options = {"quantization_config": hub, "expert_dtype": "fp4"}
    edit_config(root / "fp4", **{"quantization_config": {"quant_method": "mxfp4"}} if family == "gpt_oss" else options)
    return root


@pytest.fixture(scope="module", params=["gpt_oss", "deepseek_v4"])
def root(request, tmp_path_factory):
    return write(request.param, tmp_path_factory.mktemp("mxfp4"))


def assert_is_twin(model, root):
    twin = pretrained(root / "twin")
    assert all(torch.equal(values(each), twin.get_parameter(name)) for name, each in model.named_parameters())
    assert error(logits(model.eval()), logits(twin)) < 1e-4


def on_ranks(root):
    model = fp8bridge.prepare(on_meta(root / "twin"), mesh=mesh(dp_shard=2), mode="inference")
    fp8bridge.load(model, root / "fp4")
    assert_is_twin(model, root)


@pytest.mark.expects_warning("changes between float and FP8")
def test_every_way_in_gives_exactly_the_files_values(root, two, tmp_path):
    stored = pretrained(root / "fp4", quantization_config=Fp8Config())
    floats, by_state = pretrained(root / "twin"), copy.deepcopy(stored)
    for each in (*floats.parameters(), *by_state.parameters()):
        each.data.zero_()
    fp8bridge.load(floats, root / "fp4")
    by_state.load_state_dict(load_file(root / "fp4" / "model.safetensors"))
    fp8bridge.save(stored, tmp_path / "checkpoint")
    fp8bridge.load(resumed := fp8bridge.prepare(on_meta(root / "twin"), mode="inference"), tmp_path / "checkpoint")
    fp8bridge.convert(root / "fp4", tmp_path / "floats", format="float")
    for model in (stored, floats, by_state, resumed, pretrained(tmp_path / "floats")):
        assert_is_twin(model, root)
    trained = pretrained(root / "fp4", quantization_config=Fp8Config(mode="train"))
    assert all(torch.equal(each, floats.get_parameter(name)) for name, each in trained.named_parameters())
    two.run(on_ranks, root)

    for model in (stored, resumed):
        report = fp8bridge.report(model)
        assert report.converted == list(report.from_mxfp4) == ["model.layers.0.mlp.experts"]
        assert "twice the file's bytes" in str(report)
    in_file = sum(each.nbytes for key, each in written(root / "fp4")[0].items() if each.itemsize == 1)
    assert report.layers[0].bytes == pytest.approx(2 * in_file, rel=0.05)


@pytest.mark.expects_warning("will be float", "cannot load", "transformers expands MXFP8")
def test_what_is_written_no_longer_says_fp4(root, tmp_path):
    model = pretrained(root / "fp4", quantization_config=Fp8Config())
    model.save_pretrained(tmp_path / "saved")
    assert "fp4" not in json.dumps(written(tmp_path / "saved")[1])
    if "GptOss" in type(model).__name__:
        assert_is_twin(pretrained(tmp_path / "saved"), root)
        with pytest.raises(fp8bridge.Error, match="convert it to format='float'"):
            fp8bridge.convert(root / "fp4", tmp_path / "fp8")
        return
    fp8bridge.convert(root / "fp4", tmp_path / "fp8")
    assert "fp4" not in json.dumps(written(tmp_path / "fp8")[1])
    for name in ("saved", "fp8"):
        assert_is_twin(pretrained(tmp_path / name, quantization_config=Fp8Config()), root)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("holds NaN", lambda scale: torch.full_like(scale, 255)),
        (
            "no NVFP4 and no integers",
            lambda scale: torch.ones(*scale.shape[:2], 2 * scale.shape[2]).to(torch.float8_e4m3fn),
        ),
        ("no NVFP4 and no integers", lambda scale: scale.float()),
    ],
)
def test_other_scales_are_refused(message, change, tmp_path):
    folder = write("gpt_oss", tmp_path) / "fp4"
    edit(
        folder,
        lambda tensors: {key: change(each) if key.endswith("_scales") else each for key, each in tensors.items()},
    )
    with pytest.raises(fp8bridge.Error, match=message):
        pretrained(folder, quantization_config=Fp8Config())
