"""FP8 folders in each published convention, and what they hold, worked out without fp8bridge.

compressed-tensors, ModelOpt and torchao write their own. The others are written from their conventions.
"""

import copy
import json
import random
import re
import shutil
from unittest import mock

import torch
from expert_checks import moe
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import llama, tokens
from torch import nn

E4M3 = torch.float8_e4m3fn
FLOAT_LAYER = "model.layers.0.self_attn.o_proj"  # every file keeps it so
_QUANTIZED = re.compile(r"model\.layers\..*(_proj|\.w\d)\.weight")


def build(family, width):
    """Its blocks, and the gate and up of an expert, have sizes far apart, so that a scale in the wrong place shows."""
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "head_dim": width // 4}
    sizes |= {"num_attention_heads": 6 if width % 6 == 0 else 4, "initializer_range": width**-0.5}
    sizes |= {"num_key_value_heads": sizes["num_attention_heads"], "head_dim": width // sizes["num_attention_heads"]}
    model = (
        llama(**sizes)
        if family == "llama"
        else moe(family, **sizes, **{"moe_intermediate_size": width} if "3" in family else {})
    )
    for name, each in model.named_parameters():
        if "_proj" in name:
            each.data[..., :8, :8] *= 6
            each.data[..., -8:, -8:] *= 3
    model.config.architectures = [type(model).__name__]
    return model.eval()


def _spread(scale, shape, block):
    scale = 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale
    scale = scale.float().reshape(-(-shape[0] // block[0]), -1)
    return scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def _sizes(layout, shape):
    return {"tensor": tuple(shape), "row": (1, shape[1]), "block": (128, 128), "mx": (1, 32)}[layout]


def quantized(weight, layout):
    block = _sizes(layout, weight.shape)
    if layout == "mx":
        scale = ((weight.unflatten(1, (-1, 32)).abs().amax(2) / 448).log2().ceil() + 127).to(torch.uint8)
        return (weight / _spread(scale, weight.shape, block)).to(E4M3), scale
    scale = (
        torch.tensor([[part.abs().max() for part in rows.split(block[1], 1)] for rows in weight.split(block[0])]) / 448
    )
    return (weight / _spread(scale, weight.shape, block)).clamp(-448, 448).to(E4M3), scale


def _layers(tensors):
    return [key.removesuffix(".weight") for key in tensors if _QUANTIZED.fullmatch(key) and FLOAT_LAYER not in key]


def _by_convention(layout, scale_name, config, static=None):
    def write(model, tensors):
        for layer in _layers(tensors):
            tensors[f"{layer}.weight"], scale = quantized(tensors[f"{layer}.weight"], layout)
            tensors[f"{layer}.{scale_name}"] = scale.reshape(()) if layout == "tensor" else scale
            tensors |= {f"{layer}.{static}": torch.tensor(0.02)} if static else {}
        return tensors, config and config | {"modules_to_not_convert": ["lm_head", FLOAT_LAYER]}, {}

    return layout, write


def _by_compressed_tensors(layout, preset):
    def write(model, tensors):
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

        layers = nn.ModuleList(
            nn.Linear(*tensors[f"{name}.weight"].shape[::-1], bias=False) for name in _layers(tensors)
        )
        scheme = preset_name_to_scheme(preset, ["Linear"])
        config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head", FLOAT_LAYER])
        apply_quantization_config(layers, config)
        for name, layer in zip(_layers(tensors), layers, strict=True):
            layer.weight.data = tensors[f"{name}.weight"]
            scale = quantized(layer.weight.data, layout)[1]
            layer.weight_scale.data = (2.0 ** (scale - 127.0) if layout == "mx" else scale).view_as(layer.weight_scale)
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(0.02)
        ModelCompressor(quantization_config=config).compress_model(layers)
        for name, layer in zip(_layers(tensors), layers, strict=True):
            tensors |= {f"{name}.{key}": each for key, each in layer.state_dict().items()}
        format = "mxfp8-quantized" if layout == "mx" else "float-quantized"
        return tensors, config.model_dump(mode="json") | {"format": format}, {}

    return layout, write


def _by_torchao(layout):
    def write(model, tensors):
        from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
        from torchao.quantization import Float8Tensor, Float8WeightOnlyConfig, PerRow, PerTensor
        from transformers import TorchAoConfig

        for key in (f"{layer}.weight" for layer in _layers(tensors)):
            tensors[key] = Float8Tensor.from_hp(tensors[key], granularity=PerRow() if layout == "row" else PerTensor())
        tensors, header = flatten_tensor_state_dict(tensors)
        return tensors, TorchAoConfig(Float8WeightOnlyConfig()).to_dict(), header

    return layout, write


def _by_modelopt(model, name, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import tensor_quant

    config = copy.deepcopy(getattr(mtq, name))
    config["quant_cfg"].append({"quantizer_name": f"{FLOAT_LAYER}.*", "enable": False})
    with mock.patch.object(tensor_quant, "dynamic_block_quantize_op", lambda x, *_: x):  # for CUDA. No file needs it.
        model = mtq.quantize(copy.deepcopy(model), config, lambda each: each(tokens(4, 32)))
        export_hf_checkpoint(model, torch.float32, folder)


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3"} | weight}}


_HUB = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CONVENTIONS = {
    "hub-block": _by_convention("block", "weight_scale_inv", _HUB),
    "hub-static": _by_convention(
        "tensor", "weight_scale", {"quant_method": "fp8", "activation_scheme": "static"}, "input_scale"
    ),
    "compressed-static": _by_compressed_tensors("tensor", "FP8"),
    "compressed-row": _by_compressed_tensors("row", "FP8_DYNAMIC"),
    "compressed-block": _by_compressed_tensors("block", "FP8_BLOCK"),
    "modelopt": ("tensor", "FP8_DEFAULT_CFG"),
    "modelopt-row": ("row", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "hub-mx": _by_convention("mx", "weight_scale_inv", _HUB | {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    "compressed-mx": _by_compressed_tensors("mx", "MXFP8"),
    "modelopt-mx": ("mx", "MXFP8_DEFAULT_CFG"),
    "fbgemm": _by_convention("row", "weight_scale", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    "quark": _by_convention("tensor", "weight_scale", quark(qscheme="per_tensor"), "input_scale"),
    "torchao": _by_torchao("row"),
    "comfy": _by_convention("tensor", "scale_weight", None, "scale_input"),
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write(model, convention, root):
    """Makes `fp8`, and two float folders: `twin` with its values, and `codes` with its codes."""
    layout, writer = CONVENTIONS[convention]
    model.save_pretrained(root / "twin")
    shutil.copytree(root / "twin", root / "codes")
    if isinstance(writer, str):
        _by_modelopt(model, writer, root / "fp8")
    else:
        shutil.copytree(root / "twin", root / "fp8")
        tensors, config, header = writer(model, load_file(root / "twin" / "model.safetensors"))
        save_file(
            {k: each.contiguous() for k, each in tensors.items()},
            root / "fp8" / "model.safetensors",
            {"format": "pt"} | header,
        )
        edit_config(root / "fp8", **{"quantization_config": config} if config else {})
    stored, values = load_file(root / "fp8" / "model.safetensors"), load_file(root / "twin" / "model.safetensors")
    codes = dict(values)
    for layer in _layers(values):
        weight, scale = (
            next(stored[f"{layer}.{name}"] for name in names if f"{layer}.{name}" in stored)
            for names in (
                ("weight", "_weight_qdata"),
                ("weight_scale_inv", "weight_scale", "_weight_scale", "scale_weight"),
            )
        )
        assert weight.dtype == E4M3
        codes[f"{layer}.weight"] = weight.float()
        values[f"{layer}.weight"] = weight.float() * _spread(scale, weight.shape, _sizes(layout, weight.shape))
    for name, tensors in (("twin", values), ("codes", codes)):
        save_file(tensors, root / name / "model.safetensors", {"format": "pt"})
    return root / "fp8"


def pretrained(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, **options)


def on_meta(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()


@torch.no_grad()
def logits(model):
    return model(tokens(2, 9)).logits


def edit(folder, change):
    with safe_open(path := folder / "model.safetensors", "pt") as file:
        tensors, header = {key: file.get_tensor(key).clone() for key in list(file.keys())}, file.metadata()
    path.unlink()  # a model may still have it mapped
    save_file({key: each.contiguous() for key, each in change(tensors).items()}, path, header)


def written(folder):
    tensors = {key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}
    return tensors, json.loads((folder / "config.json").read_text())


def plant_files(folder, seed, prefix=""):
    """Writes files with random names, some of them close to those of a model's own. Returns the names."""
    draw, names = random.Random(seed), []
    for _ in range(8):
        word = "".join(draw.choices("abcdefghij", k=6))
        stem = draw.choice([word, f"{word}_config", f"tokenizer_{word}", f"LICENSE_{word}", f"README_{word}"])
        stem = draw.choice([stem, stem, f"modeling_{word}", f"{word}/config", f"{word}/vocab", f"{word}/README"])
        names.append(prefix + stem + draw.choice(["", ".json", ".txt", ".md", ".py", ".yaml", ".model", ".jinja"]))
        (folder / names[-1]).parent.mkdir(exist_ok=True)
        (folder / names[-1]).write_text("{}")
    return names
