"""Data, models and comparisons that the tests share."""

import contextlib
import itertools
import os
from pathlib import Path
from unittest import mock

import torch
from torch import nn

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
STARTUP = ROOT / "tests" / "helpers" / "startup"  # on the path of each Python that a test starts
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

TRAIN = [("native", r) for r in ("tensorwise", "rowwise", "blockwise")]
TRAIN += [("torchao", "tensorwise"), ("torchao", "rowwise"), ("native", "mxfp8"), ("torchao", "mxfp8")]
INFERENCE = [(b, r) for b in ("native", "torchao") for r in ("weight_only", "tensorwise", "rowwise", "blockwise")]
INFERENCE += [("native", "mxfp8"), ("torchao", "mxfp8")]
EVERY = [{"backend": b, "mode": "train", "recipe": r} for b, r in TRAIN] + [
    {"backend": b, "mode": "inference", "recipe": r} for b, r in INFERENCE
]
STORED = [options for options in EVERY if options["mode"] == "inference"]
TRAINED = [options for options in EVERY if options["mode"] == "train"]
MX_TRAINED = [options for options in TRAINED if options["recipe"] == "mxfp8"]  # FSDP gathers these in float

# Relative L2 distance from float. Two e4m3 operands give about 0.04 per matmul, and an e5m2 gradient about 0.06.
FP8_OUTPUT, FP8_GRADIENT = 0.08, 0.15
# From the same arithmetic in another order, rounded once to the result's dtype.
ROUNDING = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}


def python_path(*folders):
    """Returns PYTHONPATH with these folders in front."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def label(options):
    return "-".join(options.values())


def data(*shape, seed=0, dtype=torch.float32, device="cpu"):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def error(got, want):
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return float((got - want).norm() / want.norm().clamp_min(1e-300))


def mlp(*widths, seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).to(dtype)


def llama(seed=0, **overrides):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": 128, "tie_word_embeddings": True}
    return LlamaForCausalLM(LlamaConfig(**sizes | overrides))


def shallow_llama(seed=0, **overrides):
    """Returns a Llama of one layer. On three or four ranks, a test's time goes with the number of tensors."""
    return llama(seed, num_hidden_layers=1, **overrides)


def flux(seed=0):
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(seed)
    sizes = {"num_layers": 2, "num_single_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
    return FluxTransformer2DModel(
        in_channels=16, joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8), **sizes
    )


def unet(seed=0):
    from diffusers import UNet2DConditionModel

    torch.manual_seed(seed)
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
    sizes = {"block_out_channels": (32, 32), "layers_per_block": 1, "cross_attention_dim": 32, "attention_head_dim": 4}
    return UNet2DConditionModel(sample_size=8, use_linear_projection=True, **blocks, **sizes)


def unet_loss(model):
    predicted = model(data(2, 4, 8, 8), torch.tensor([1, 5]), data(2, 7, 32)).sample
    return (predicted - data(2, 4, 8, 8, seed=1)).square().mean()


def flux_inputs(seed):
    image, text, pooled = data(2, 6, 16, seed=seed), data(2, 5, 32, seed=seed), data(2, 32, seed=seed)
    return image, text, pooled, torch.tensor([0.1, 0.7]), data(6, 3), data(5, 3)


def flux_loss(model, seed):
    out = model(*flux_inputs(seed)).sample
    return (out - data(2, 6, 16, seed=seed + 100)).square().mean()


def loaded_with_tp(model, mesh, folder):
    """The same model, as transformers itself shards it. Version 5 makes its own mesh, and does the FSDP too."""
    import transformers
    from safetensors.torch import save_file

    folder = folder / str(torch.distributed.get_rank())
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    options, size = {"tp_plan": "auto", "device_mesh": mesh["tp"]}, mesh["tp"].size()
    if not transformers.__version__.startswith("4."):
        config = transformers.distributed.DistributedConfig(tp_size=size, fsdp_size=mesh.size() // size)
        options = {"distributed_config": config}
    with loading_on_any_device():
        return type(model).from_pretrained(folder, **options).train()


@contextlib.contextmanager
def loading_on_any_device():
    """Given a mesh, transformers 4 takes the local rank for the index of a GPU, even on CPU ranks."""
    from transformers import modeling_utils

    upstream = getattr(modeling_utils, "_load_state_dict_into_meta_model", None)
    if upstream is None or torch.cuda.is_available():
        yield
        return
    on_the_cpu = lambda *args, **kwargs: upstream(*args, **kwargs | {"device_map": {"": "cpu"}})  # noqa: E731
    with mock.patch.object(modeling_utils, "_load_state_dict_into_meta_model", on_the_cpu):
        yield


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False))


def tokens(batch, length, seed=0):
    return torch.randint(0, 128, (batch, length), generator=torch.Generator().manual_seed(seed))


def held_bytes(tensor):
    """The storage that a tensor keeps alive on this rank, through any wrappers."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return sum(held_bytes(part) for part in parts if isinstance(part, torch.Tensor))
    return tensor.untyped_storage().nbytes()


def forward_backward(model, x, seed=1):
    """The output, the input's gradient, and each parameter's gradient, by name."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    out = model(x)
    out.backward(data(*out.shape, seed=seed, dtype=out.dtype, device=out.device))
    return {"output": out, "input": x.grad} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_compiles(model, backend, inputs, tolerance):
    wanted = [forward_backward(model, x) for x in inputs]
    model.compile(backend=backend, fullgraph=True)
    for x, want in zip(inputs, wanted, strict=True):
        got = forward_backward(model, x)
        assert got.keys() == want.keys()
        assert all(error(got[name], want[name]) <= tolerance for name in want)
        with torch.no_grad():
            assert error(model(x), want["output"]) <= tolerance


class Block(nn.Module):
    """dynamo leaves torch's own containers alone when they are the root."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)
