"""What files say of single layers: that inputs stay float or are clipped, or that shards have one scale."""

import copy
import json

import pytest
import torch
from published_files import E4M3, quantized
from safetensors.torch import save_file
from support import data, error, mlp

import fp8bridge
from fp8bridge.formats.read.model_files import ModelFiles


def stored(recipe, backend="native"):
    return fp8bridge.prepare(mlp(64, 64, 64), backend, mode="inference", recipe=recipe)


def publish(folder, layout, more=(), header=None, config=None):
    tensors, weights = dict(more), []
    for name in ("0", "2"):
        codes, scale = quantized(data(64, 64, seed=int(name)), layout)
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale": scale, f"{name}.bias": torch.zeros(64)}
        weights.append(codes.float() * scale)
    save_file(tensors, folder / "model.safetensors", header)
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return weights


NOTES = {"layers": {"0": {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}}}


@pytest.mark.parametrize(
    ("marks", "recipes"),
    [
        ({"header": {"_quantization_metadata": json.dumps(NOTES)}}, ["weight_only", "tensorwise"]),
        ({"more": {"scaled_fp8": torch.zeros(2, dtype=E4M3)}}, ["weight_only"] * 2),
    ],
)
def test_comfyuis_full_precision_layers_keep_float_inputs(tmp_path, marks, recipes):
    weight, x = publish(tmp_path, "tensor", **marks)[0], data(8, 64)
    fp8bridge.load(model := stored("tensorwise"), tmp_path)
    assert [each.recipe for each in fp8bridge.report(fp8bridge.prepare(model)).layers] == recipes
    assert error(model[0](x), x @ weight.T) < 1e-5
    fp8bridge.save(model, tmp_path / "checkpoint")
    fp8bridge.load(resumed := stored(recipes[1]), tmp_path / "checkpoint")
    assert torch.equal(resumed(x), model(x))


@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_fbgemms_bound_keeps_an_outlier_from_setting_the_scale(tmp_path):
    weight = publish(tmp_path, "row", config={"quant_method": "fbgemm_fp8", "activation_scale_ub": 4.0})[0]
    x = data(8, 64)
    x[:, 0] = 1000.0
    rounded = (x / (4 / 448)).clamp(-448, 448).to(E4M3).float() * (4 / 448)
    fp8bridge.load(model := stored("rowwise"), tmp_path)
    fp8bridge.save(model, tmp_path / "checkpoint")
    fp8bridge.load(resumed := stored("rowwise"), tmp_path / "checkpoint")
    torch.save(model, tmp_path / "whole.pt")
    for each in (model, resumed, copy.deepcopy(model), torch.load(tmp_path / "whole.pt", weights_only=False)):
        assert error(each[0](x), rounded @ weight.T) < 1e-5
    fp8bridge.load(model := stored(None), tmp_path)
    assert error(model[0](x), x @ weight.T) < 1e-5
    with pytest.raises(fp8bridge.Error, match="activation_scale_ub, which backend='torchao' cannot take"):
        fp8bridge.load(stored("rowwise", "torchao"), tmp_path)


def test_the_shards_of_an_embedding_share_one_scale():
    shards = {f"table.shard_{index}.weight": data(4, 8, seed=index).to(E4M3) for index in range(3)}
    layout = fp8bridge.formats.conventions.layout_of({"quant_method": "fp8", "weight_block_size": [128, 128]}, "here")
    found = ModelFiles((), shards | {"table.weight_scale": torch.tensor([0.25])}).decode(layout).tensors
    assert found.keys() == shards.keys()
    assert all(torch.equal(found[key].to(torch.float32), each.float() / 4) for key, each in shards.items())
