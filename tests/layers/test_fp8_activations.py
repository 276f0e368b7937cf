"""What a forward holds for the backward, by default and with `fp8_activations=True`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from expert_checks import moe
from ranks import mesh
from sharded_checks import assert_llama_matches
from support import FP8_OUTPUT, data, error, flux, flux_loss, llama, mlp, tokens, with_lora
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import AutoConfig, AutoModelForCausalLM

import fp8bridge
from fp8bridge import Error, Fp8Config, Fp8Warning
from fp8bridge.layers import packed_activations

ON = {"fp8_activations": True}


def saved_by(model, step):
    """Each tensor that the graph holds, but for the parameters."""
    saved, parameters = {}, [getattr(each, name, each) for each in model.parameters() for name in ("codes", "scale")]

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor = tensor.detach()
        return tensor

    with saved_tensors_hooks(note, lambda tensor: tensor):
        step(model)
    weights = {each.untyped_storage().data_ptr() for each in parameters}
    return [each for address, each in saved.items() if address not in weights]


def held(model, step):
    return sum(each.untyped_storage().nbytes() for each in saved_by(model, step))


def loss(model):
    return model(tokens(2, 40), labels=tokens(2, 40), use_cache=False).loss


def gradients(model, step=loss):
    model.zero_grad()
    (value := step(model)).backward()
    return value, torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def test_a_small_llama_holds_less_than_in_bf16():
    def size(**options):
        model = llama(hidden_size=256, intermediate_size=896, num_key_value_heads=4).bfloat16().model
        return held(
            fp8bridge.prepare(model, **options) if options else model, lambda m: m(tokens(16, 256), use_cache=False)
        )

    floats = size()
    assert size(mode="train") / floats <= 0.95 and size(**ON) / floats <= 0.6


class Headed(nn.Module):
    def __init__(self, head):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.head = nn.Linear(64, 128), nn.Linear(128, 64), head

    def forward(self, x):
        return self.head(self.down(nn.functional.gelu(self.up(x))))


@pytest.mark.parametrize(
    "head",
    [
        lambda h: h.amax(-1),
        lambda h: h.amax(1),
        lambda h: h / h.abs().max(),
        lambda h: (100 * h).logsumexp(-1),
        lambda h: nn.functional.binary_cross_entropy((15 * h).sigmoid(), torch.zeros_like(h)),
        lambda h: nn.functional.mse_loss(h, h.detach() + data(*h.shape) / 1000),
    ],
)
def test_an_op_that_needs_exact_values_gets_them(head):
    models = fp8bridge.prepare(Headed(head), **ON), fp8bridge.prepare(Headed(head))
    got, want = (gradients(each, lambda model: model(data(2, 40, 64)).square().sum())[1] for each in models)
    assert 0 < error(got, want) < FP8_OUTPUT


F = nn.functional
PACKED = {
    "mul": lambda h: h * h.flip(0),
    "square": lambda h: h.pow(2),
    "cube": lambda h: h.pow(3),
    "erf": torch.erf,
    "gelu": F.gelu,
    "silu": F.silu,
    "mish": F.mish,
    "glu": F.glu,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "layer_norm": lambda h: F.layer_norm(h, h.shape[-1:], eps=1e-30),
    "rms_norm": lambda h: F.rms_norm(h, h.shape[-1:], eps=1e-20),
    "mm": lambda h: h @ h.t().contiguous(),
    "addmm": lambda h: torch.addmm(data(128), h, h.flip(0)),
}
EXACT = {
    "clamp": lambda h: h.clamp(-3, 7),
    "root": lambda h: h.abs().pow(0.5),
    "inverse": lambda h: h.pow(-1),
    "hardswish": F.hardswish,
    "elu": lambda h: F.elu(h, alpha=2),
    "softplus": lambda h: F.softplus(h, threshold=7),
}
INPUTS = {
    "signed": lambda x: x,
    "offset": lambda x: x + 30,
    "offset below": lambda x: x - 30,
    "tiny": lambda x: x * 1e-6,
    "tiny beside large": lambda x: x * torch.tensor([1e-7, 1.0]).repeat(64),
    "at thresholds": lambda x: x * 0.02 + torch.tensor([0.0, -3.0, 3.0, 7.0]).repeat(32),
}


class Applying(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x + 0) + 0


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("op", PACKED | EXACT)
def test_each_op_keeps_its_gradient_on_hard_inputs(op, inputs):
    plain, packing = Applying((PACKED | EXACT)[op]), Applying((PACKED | EXACT)[op])
    packed_activations.enter(packing, packs=True)
    x = INPUTS[inputs](data(128, 128)).requires_grad_()
    upstream = data(*plain(x).shape, seed=1)
    got, want = (torch.autograd.grad(each(x), x, upstream)[0] for each in (packing, plain))
    if op in EXACT:
        assert torch.equal(got, want)
    else:
        assert torch.uint8 in {each.dtype for each in saved_by(packing, lambda model: model(x))}
        # Far out, where an activation is flat, what is left of the gradient is below fp32's rounding of its source.
        assert (got - want).norm() <= FP8_OUTPUT * want.norm() + 1e-7 * upstream.norm() * (inputs != "tiny")


def test_a_deleted_model_is_freed_without_the_collector():
    model = fp8bridge.prepare(Headed(torch.neg), **ON)
    model(data(4, 64)).sum().backward()
    gc.collect()
    reference = weakref.ref(model)
    del model
    assert reference() is None


def family(name):
    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 128}
        extra = {"ffn_dim": 160, "word_embed_proj_dim": 64, "max_position_embeddings": 64} if name == "opt" else {}
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes, **extra)).eval()

    return build


@pytest.mark.parametrize(
    ("build", "step"),
    [
        (llama, loss),
        (moe, loss),
        (lambda: moe("llama4_text"), loss),
        (family("gpt2"), loss),
        (family("opt"), loss),
        (flux, lambda model: flux_loss(model, 0)),
        (lambda: Headed(lambda hidden: hidden), lambda model: model(data(40, 64)).square().mean()),
    ],
    ids=["llama", "qwen3_moe", "llama4", "gpt2", "opt", "flux", "mlp"],
)
@pytest.mark.parametrize("options", [{}, {"mode": "inference"}], ids=["train", "inference"])
def test_the_output_is_the_same_and_the_gradients_are_near(build, step, options):
    plain, packing = fp8bridge.prepare(build(), **options), fp8bridge.prepare(build(), **options, **ON)
    (want, wanted), (got, gotten) = gradients(plain, step), gradients(packing, step)
    assert torch.equal(got, want) and 0 < error(gotten, wanted) < 2 * FP8_OUTPUT
    assert held(packing, step) < held(plain, step)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_attention_and_the_loss_stay_float_inside_a_block_that_packs(implementation):
    def floats(**options):
        model = fp8bridge.prepare(family("opt")(), **options)
        model.set_attn_implementation(implementation)
        shapes = [each.shape for each in saved_by(model, loss) if each.dtype == torch.float32]
        return sorted(shape for shape in shapes if shape and shape[-1] in (32, 40, 128))

    assert floats(**ON) == floats() != []


def test_weights_are_never_packed():
    """Neither a skipped layer's, nor their casts, though they have as many rows as there are tokens."""
    model = fp8bridge.prepare(nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))), skip="1", **ON)
    plain = fp8bridge.prepare(nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))), skip="1")
    plain.load_state_dict(model.state_dict())
    with torch.autocast("cpu"):
        got, want = (
            torch.autograd.grad(each(x := data(64, 64).requires_grad_()).sum(), x)[0] for each in (model, plain)
        )
    assert torch.equal(got, want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_still_drops_what_is_packed(reentrant):
    model, plain = fp8bridge.prepare(llama(), **ON), fp8bridge.prepare(llama())
    want = gradients(model)[1]
    for each in (model, plain):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    # The reentrant kind makes a leaf of each block's input, and a leaf is held anyway.
    assert error(gradients(model)[1], want) <= FP8_OUTPUT * reentrant and held(model, loss) < held(plain, loss)


def test_lora_a_copy_a_pickle_and_a_loaded_model(tmp_path):
    llama().save_pretrained(tmp_path)
    model = fp8bridge.prepare(fp8bridge.prepare(llama(), mode="inference", **ON), **ON)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Fp8Config(**ON))
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded]
    assert "model.layers.*.mlp" in str(fp8bridge.report(model)) and len(fp8bridge.report(loaded).fp8_activations) == 7
    plain, model = with_lora(fp8bridge.prepare(llama(), mode="inference")), with_lora(model)
    assert 0 < error(want := gradients(model)[1], gradients(plain)[1]) < FP8_OUTPUT
    assert all(torch.equal(gradients(with_lora(each))[1], want) for each in others)


def test_a_dequantized_model_packs_no_more(tmp_path):
    llama().save_pretrained(tmp_path)
    configs = Fp8Config(**ON), Fp8Config()
    models = [AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=each).dequantize() for each in configs]
    assert torch.equal(*(gradients(each)[1] for each in models))


def test_a_graph_is_freed_without_the_collector_and_a_write_is_still_noticed():
    model = fp8bridge.prepare(mlp(64, 16, 64), **ON)
    model[1].register_forward_hook(lambda _, args, out: seen.append(out.untyped_storage()))
    gc.disable()
    try:
        seen, out = [], None
        out = model(data(4, 64))
        memory = weakref.ref(seen.pop())
        assert memory() is not None
        del out
        assert memory() is None
    finally:
        gc.enable()
    out = model(data(4, 64).requires_grad_())
    with torch.no_grad():
        model[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_an_interrupt_leaves_no_hook_behind():
    def interrupt(*args):
        raise KeyboardInterrupt

    model = fp8bridge.prepare(mlp(64, 64, 64), **ON)
    model[1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(data(4, 64))
    assert fp8bridge._torch.autograd.saved_tensor_hooks() is None


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_compiler_is_refused_by_name_unless_nothing_is_saved(fullgraph):
    torch.compiler.reset()
    model = fp8bridge.prepare(llama(num_hidden_layers=1), **ON).model.layers[0].mlp
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    with pytest.raises(Exception, match=r"fp8_activations=True does not work under torch\.compile"):
        compiled(data(4, 64))
    with torch.no_grad():
        assert torch.equal(compiled(data(4, 64)), model(data(4, 64)))


def test_a_model_with_nothing_to_pack_and_an_old_torch_say_so(monkeypatch):
    with pytest.warns(Fp8Warning, match="has no effect"):
        fp8bridge.prepare(mlp(32, 32), **ON)
    monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    with pytest.raises(Error, match=r"needs torch 2\.8"):
        fp8bridge.prepare(mlp(32, 32, 32), **ON)


def sharded_llama_matches(options, sizes):
    def build():
        return llama(intermediate_size=192)

    sharded, plain = (
        fp8bridge.prepare(build(), mesh=mesh(**sizes), **options | more) for more in ({}, {"fp8_activations": False})
    )
    assert_llama_matches(sharded, options, sizes, build)
    assert bytes_by_token(sharded) < bytes_by_token(plain) / 2


def bytes_by_token(model):
    """Of the float tensors that have a batch and a sequence."""
    saved = []
    with saved_tensors_hooks(lambda x: (saved.append(x.nbytes * (x.dim() == 3)), x.detach())[1], lambda x: x):
        loss(model).backward()
    return sum(saved)


@pytest.mark.parametrize(
    "options", [ON, {"mode": "inference", "recipe": "weight_only", **ON}], ids=["train", "inference"]
)
@pytest.mark.parametrize("sizes", [{"dp_shard": 2}, {"tp": 2}], ids=str)
@pytest.mark.sweep
def test_under_fsdp_and_tensor_parallelism(two, options, sizes):
    two.run(sharded_llama_matches, options, sizes)
