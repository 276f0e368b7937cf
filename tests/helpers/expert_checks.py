"""Small mixtures of experts, and the checks of the grouped matmuls that every tier of kernels must pass."""

import copy
import itertools
import random

import torch
from ranks import values
from support import ROUNDING, data, error
from torch import nn

from fp8bridge.functional import grouped, training
from fp8bridge.kernels import reference
from fp8bridge.tensor import stacks
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE, TRAINING

EXPERTS = "model.layers.0.mlp.experts"
FAMILIES = {
    "qwen3_moe": {"moe_intermediate_size": 48, "num_experts": 4},
    "gpt_oss": {"num_local_experts": 4},  # transposed, biased and interleaved
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48, "num_experts_per_tok": 1},  # by bmm
    "deepseek_v3": {"moe_intermediate_size": 48, "n_routed_experts": 4, "first_k_dense_replace": 0, "n_group": 1}
    | {"topk_group": 1, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    | {"v_head_dim": 16, "head_dim": 8},
}


def moe(family="qwen3_moe", seed=0, **overrides):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 4, "head_dim": 16, "vocab_size": 128, "num_experts_per_tok": 2}
    sizes |= {"initializer_range": 0.1, "pad_token_id": 0}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **sizes | FAMILIES.get(family, {"num_local_experts": 4}) | overrides)
    )
    for name, each in model.named_parameters():
        if name.endswith("_bias") and not each.is_meta:
            each.data.normal_(std=0.1)
    return model


def deepseek_v4():
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    sizes = {"hidden_size": 128, "q_lora_rank": 128, "o_lora_rank": 128, "moe_intermediate_size": 128, "head_dim": 128}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}
    return DeepseekV4ForCausalLM(DeepseekV4Config(vocab_size=128, o_groups=2, **sizes, **counts))


def twin_of(stored, floats):
    twin = copy.deepcopy(floats)
    twin.load_state_dict({name: values(each) for name, each in stored.state_dict().items()})
    return twin


class OwnExperts(nn.Module):
    """As torchtitan's: sorted tokens, their counts, and torch's grouped matmul."""

    def __init__(self):
        super().__init__()
        self.w1, self.w2 = nn.Parameter(data(3, 48, 32) / 6), nn.Parameter(data(3, 32, 48, seed=1) / 7)

    def forward(self, x, counts):
        ends = counts.cumsum(0, dtype=torch.int32)
        hidden = torch._grouped_mm(x, self.w1.transpose(-2, -1), offs=ends).tanh()
        return torch._grouped_mm(hidden, self.w2.transpose(-2, -1), offs=ends)


def _case(seed, device, dtypes):
    """Groups that are empty, odd, of one token and of over a strip, with sizes far apart, and tokens past the last."""
    draw = random.Random(seed)
    counts = draw.sample([0, 0, 1, 1, 3, 17, 130], draw.choice([1, 3, 5]))
    outputs, inputs, dtype = draw.choice([5, 64, 192, 256]), draw.choice([7, 64, 192, 256]), draw.choice(dtypes)
    edges = [0, *itertools.accumulate(counts)]
    x = data(edges[-1] + draw.choice([0, 2]), inputs, seed=seed)
    weight = data(len(counts), outputs, inputs, seed=seed + 1)
    for index, (start, end) in enumerate(itertools.pairwise(edges)):
        x[start:end] *= 3.0**-index
        weight[index] *= 1.7**index
    return x.to(device, dtype), weight.to(device, dtype), edges, draw.random() < 0.5


def _ends(edges, device):
    return torch.tensor(edges[1:], dtype=torch.int32, device=device)


def stored_groups_match(device, seed, dtypes, fp8_sums=0.0):
    x, weight, edges, transposed = _case(seed, device, dtypes)
    recipe = list(STORAGE.values())[seed % len(STORAGE)]
    lying = weight.transpose(1, 2).contiguous() if transposed else weight
    matrix = stacks.quantize(lying, recipe.weight, transposed)
    if seed % 3 == 0:  # as FSDP gathers it
        matrix = matrix._replace(codes=matrix.codes.contiguous())
    stack, grad = Fp8Tensor(matrix, recipe, x.dtype, lying.shape), data(len(x), weight.shape[1], dtype=x.dtype)
    got = grouped.stored(x.requires_grad_(), stack, _ends(edges, device), transposed)
    got.backward(grad.to(device))
    want, want_grad = torch.zeros(got.shape), torch.zeros(x.shape)
    for expert, (start, end) in zip(weight.cpu(), itertools.pairwise(edges), strict=True):
        rows, codes = x.detach()[start:end].cpu(), reference.quantize(expert, recipe.weight)
        rows = reference.quantize(rows, recipe.activation) if recipe.activation else rows
        want[start:end] = reference.matmul(rows, codes, None, torch.float32)
        want_grad[start:end] = grad[start:end].float() @ reference.dequantize(codes, torch.float32)
    tolerance = max(ROUNDING[x.dtype], fp8_sums)
    assert error(got, want) < tolerance and error(x.grad, want_grad) < tolerance


def training_groups_match(device, seed, dtypes, fp8_sums=0.0):
    x, weight, edges, transposed = _case(seed, device, dtypes)
    recipe = list(TRAINING.values())[seed % len(TRAINING)]
    weight = weight.transpose(1, 2).contiguous().transpose(1, 2) if transposed else weight
    grad = data(len(x), weight.shape[1], dtype=x.dtype) * torch.logspace(0, -1, len(x), dtype=x.dtype)[:, None]

    def looped(x, weight):
        spans = zip(weight, itertools.pairwise(edges), strict=True)
        parts = [training.linear(x[start:end], each, None, recipe, True, None) for each, (start, end) in spans]
        return torch.cat([*parts, x.new_zeros(len(x) - edges[-1], weight.shape[1])])

    def at_once(x, weight):
        return grouped.training(recipe, x, weight.transpose(1, 2), _ends(edges, device))

    results = []
    for multiply, place in ((at_once, device), (looped, "cpu")):
        operands = [each.detach().to(place).requires_grad_() for each in (x, weight)]
        out = multiply(*operands)
        results.append([out, *torch.autograd.grad(out, operands, grad.to(place))])
    assert all(error(got, want) < max(ROUNDING[x.dtype], fp8_sums) for got, want in zip(*results, strict=True))
