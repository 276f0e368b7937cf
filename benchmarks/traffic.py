"""The most that an H100 could gain over bf16, from a step's launches, bytes and arithmetic. It needs no GPU.

The step runs on the meta device, which passes for the card. Each launch is charged what a perfect kernel would take,
with the traffic that the order of its programs implies, and Python nothing. So the result is a ceiling.
"""

import contextlib
import functools
import importlib.util
import math
from typing import NamedTuple
from unittest import mock

import launch_order
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fp8bridge
from fp8bridge.kernels import devices, ops, plans

BYTES_PER_SECOND, BF16_FLOPS, FP8_FLOPS, LEAST_SECONDS = 3e12, 750e12, 1500e12, 2e-6
BF16 = torch.bfloat16
_MATMULS = ("mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm")
# The sizes whose product is a Triton matmul's count of multiplications.
_OUR_MATMULS = {
    "_weight_only": ("tokens", "rows", "inner"),
    "_block_matmul": ("rows", "columns", "inner"),
    "_grouped_matmul": ("tokens", "columns", "inner"),
    "_grouped_weight_only": ("tokens", "columns", "inner"),
    "_grouped_outer": ("rows", "columns", "a_stride"),
}


class Launched(NamedTuple):
    bytes: int
    multiplications: int = 0
    in_fp8: bool = False

    def seconds(self):
        arithmetic = 2 * self.multiplications / (FP8_FLOPS if self.in_fp8 else BF16_FLOPS)
        return max(self.bytes / BYTES_PER_SECOND, arithmetic, LEAST_SECONDS)


class Cost(NamedTuple):
    launches: int
    bytes_outside_matmuls: int
    seconds: float


def _bytes(values):
    """A broadcast dimension is read once."""
    tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
    counts = (math.prod(size for size, step in zip(each.shape, each.stride(), strict=True) if step) for each in tensors)
    return sum(count * each.itemsize for count, each in zip(counts, tensors, strict=True))


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launched = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not set(types) <= {torch.Tensor, nn.Parameter}:
            return NotImplemented  # look inside tensor subclasses
        out, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name in _MATMULS:
            self.launched.append(
                Launched(_bytes((args, out)), args[0].numel() * args[1].shape[-1], args[0].itemsize == 1)
            )
        elif not (func.is_view or "empty" in name or name in ("_unsafe_view", "lift_fresh", "device")):
            reads_first = not (name.startswith("new_") or name.endswith("_like") or name in ("copy_", "index_copy_"))
            self.launched.append(Launched(_bytes((args if reads_first else args[1:], out))))
        return out

    def note(self, launch, *tensors):
        self.launched.append(work_of(launch, tensors))


def work_of(launch, tensors):
    name, moved = launch.kernel.__name__, _bytes(tensors)
    given = dict(zip(launch.kernel.arg_names, (*tensors, *launch.sizes), strict=False))
    if name in _OUR_MATMULS:
        count = math.prod(given[size] for size in _OUR_MATMULS[name])
        moved = max(moved, launch_order.traffic(launch, tensors).moved) if name in launch_order.KERNELS else moved
        return Launched(moved, count, launch.constants.get("FP8_CORES", False))
    if isinstance(given.get("tokens"), torch.Tensor):  # a cast that gathers reads a token once for each of its routes
        return Launched(moved + _bytes(given["x"]) * (len(given["tokens"]) // len(given["x"]) - 1))
    return Launched(0 if name == "_zero_tail" else moved)  # every token has an expert here, so there is no tail


@contextlib.contextmanager
def as_h100(on_launch):
    from fp8bridge.kernels.gpu.launch import Launch

    with (
        mock.patch.object(devices, "capability", lambda device: 90),
        mock.patch.object(devices, "has_cublas_scaling", lambda device: True),
        mock.patch.object(Launch, "__call__", lambda *args: on_launch(*args)),
        mock.patch.object(ops, "is_intercepted", lambda: False),  # the counter must not change the path
        mock.patch.dict(plans.KNOWN, clear=True),
    ):
        yield


def _cost(model, inputs, backward):
    counter = _Counter()
    with as_h100(counter.note), torch.set_grad_enabled(backward), counter:
        outputs = tree_leaves(model(*inputs))
        if backward:
            torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])
    outside = sum(each.bytes for each in counter.launched if not each.multiplications)
    return Cost(len(counter.launched), outside, sum(each.seconds() for each in counter.launched))


def _floats(*shape):
    return torch.empty(shape, dtype=BF16, requires_grad=True)


def linear(inputs, outputs, tokens=8192):
    return nn.Linear(inputs, outputs, bias=False, dtype=BF16), [_floats(tokens, inputs)]


class _Projections(nn.Module):
    """transformers' own attention of Llama-8B, which stops once it has its queries, keys and values."""

    def __init__(self):
        from transformers.models.llama import modeling_llama

        super().__init__()
        config = modeling_llama.LlamaConfig(num_key_value_heads=8)
        config._attn_implementation = "eager"
        self.attention = modeling_llama.LlamaAttention(config, 0).to(BF16)
        self.attention.o_proj = nn.Identity()

    def forward(self, x):
        attend = mock.Mock(side_effect=lambda _, queries, *rest, **options: (queries.transpose(1, 2), None))
        without_rotary = {"apply_rotary_pos_emb": lambda queries, keys, *rest: (queries, keys)}
        with mock.patch.multiple(type(self.attention).__module__, eager_attention_forward=attend, **without_rotary):
            self.attention(x, (None, None), None)
        return attend.call_args.args[1:4]


def experts(count, hidden, width, active, tokens=8192):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    config = Qwen3MoeConfig(num_experts=count, hidden_size=hidden, moe_intermediate_size=width)
    config._experts_implementation = "grouped_mm"
    chosen = torch.empty(tokens, active, dtype=torch.int64)
    return Qwen3MoeExperts(config).to(BF16), [_floats(tokens, hidden), chosen, _floats(tokens, active)]


class Work(NamedTuple):
    title: str
    build: object
    recipes: tuple
    mode: str = "train"
    backward: bool = True
    dtype: torch.dtype = BF16  # of our weights
    fp8_gradients: bool = False


_WIDE, _TRAINING = functools.partial(linear, 4096, 14336), ("tensorwise", "rowwise", "blockwise")
_LORA, _PROMPT = functools.partial(_WIDE, tokens=4096), functools.partial(_WIDE, tokens=2048)
WORK = [
    Work("Training, 4096 to 14336", _WIDE, (*_TRAINING, "mxfp8")),
    Work("The same, from fp32 weights", _WIDE, ("rowwise",), dtype=torch.float32),
    Work("Training, Llama-8B's q, k and v", lambda: (_Projections(), [_floats(1, 8192, 4096)]), ("tensorwise",)),
    Work("Training, 576 to 1536", lambda: linear(576, 1536), ("tensorwise",)),
    Work("Training, Qwen3-30B-A3B's experts", lambda: experts(128, 2048, 768, 8), _TRAINING),
    Work("Training, Mixtral's experts", lambda: experts(8, 4096, 14336, 2), ("blockwise",)),
    Work("Frozen under LoRA, 4,096 tokens", _LORA, ("weight_only", "rowwise"), "inference"),
    Work("The same, with FP8 gradients", _LORA, ("rowwise", "blockwise"), "inference", fp8_gradients=True),
    Work("A prompt of 2,048 tokens", _PROMPT, ("weight_only", "rowwise"), "inference", backward=False),
]


def costs(work, recipe):
    """Ours, and that of bf16."""
    with torch.device("meta"):
        (model, inputs), (dense, dense_inputs) = work.build(), work.build()
    fp8bridge.prepare(model.to(work.dtype), mode=work.mode, recipe=recipe, fp8_gradients=work.fp8_gradients)
    dense.requires_grad_(work.mode == "train")
    return _cost(model, inputs, work.backward), _cost(dense, dense_inputs, work.backward)


def traffic(quick):
    columns = ["work" + " " * 30, "recipe     ", "launches (bf16)", "GB outside matmuls (bf16)", "ceiling"]
    yield "The most that an H100 could gain, counted and not measured", columns
    if importlib.util.find_spec("triton") is None:
        return
    for work in WORK[:1] if quick else WORK:
        for recipe in work.recipes:
            ours, dense = costs(work, recipe)
            moved = f"{ours.bytes_outside_matmuls / 1e9:.2f} ({dense.bytes_outside_matmuls / 1e9:.2f})"
            yield (
                work.title,
                recipe,
                f"{ours.launches} ({dense.launches})",
                moved,
                f"{dense.seconds / ours.seconds:.2f}x",
            )


SUITES = {"traffic": traffic}
