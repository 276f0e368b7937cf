"""Unchanged Accelerate scripts with Transformer Engine, and the failure that each patch cures."""

import copy
import tempfile
from pathlib import Path

import accelerated
import torch
import torch.distributed as dist
from ranks import device, values
from scripts import cures
from sharded_checks import assert_each_parameter_trains
from support import data, error, llama, loading_on_any_device, mlp, tokens
from te_stand_in import CALLS
from torch import nn


def with_te(**options):
    from accelerate.utils import TERecipeKwargs

    recipe = TERecipeKwargs(fp8_format="HYBRID", amax_history_len=8, amax_compute_algo="max")
    return accelerated.accelerator(mixed_precision="fp8", kwargs_handlers=[recipe], **options)


def prepared(accelerator, model):
    return accelerator.prepare(model, torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * nn.functional.linear(x, self.weight, self.bias)


@cures("accelerate-te-conversion", "four of the six layers fit", ranks="te_two")
def nothing_is_lost():
    torch.manual_seed(0)
    norm = nn.LayerNorm(32, elementwise_affine=False)
    exact = nn.Sequential(*mlp(32, 10, 32, 32, 32), Doubled(32, 32), norm, nn.Linear(32, 32), nn.Dropout().eval())
    exact[6].weight = exact[4].weight
    exact[9].requires_grad_(False).register_forward_hook(lambda layer, args, out: -out)
    model, x = copy.deepcopy(exact.to(device())), data(16, 32, device=device())
    wrapped, optimizer = prepared(accelerator := with_te(), model)
    assert model[6].weight is model[4].weight and not model[9].weight.requires_grad and not model[10].training
    model.load_state_dict(exact.state_dict())
    exact.load_state_dict(model.state_dict())
    for _ in range(2):  # delayed scaling has no history on its first step
        CALLS.clear()
        (out := wrapped(x)).square().sum().backward()
    assert CALLS["generic_gemm"] == 11 and 0.01 < error(out, exact(x)) < 0.15, "four of the six layers fit"
    assert_each_parameter_trains(model, optimizer, optimizer.step)
    dist.broadcast_object_list(folders := [tempfile.mkdtemp()])
    accelerator.save_state(folders[0], safe_serialization=False)
    dist.barrier()
    want = wrapped(x)
    wrapped(100 * x)
    accelerator.load_state(folders[0])
    assert torch.equal(wrapped(x), want), "the history of amaxes"
    with torch.device("meta"):
        empty = nn.TransformerEncoderLayer(32, 2, 64)
    assert with_te()._prepare_te(empty, torch.optim.SGD(empty.parameters()))[0] is empty


@cures("accelerate-te-autocast", "without FP8", ranks="te_two")
def its_own_layers_under_fsdp2():
    import transformer_engine.pytorch as te

    plugin = accelerated.fsdp2(auto_wrap_policy="no_wrap", transformer_cls_names_to_wrap=None)
    model, _ = prepared(with_te(fsdp_plugin=plugin), nn.Sequential(te.Linear(32, 32)))
    model(data(16, 32, device=device())).sum().backward()
    assert model[0].fp8, "it ran without FP8"


def on_two_dimensions():
    from accelerate import ParallelismConfig
    from transformers import LlamaForCausalLM

    config = ParallelismConfig(dp_shard_size=2, tp_size=2)
    accelerator = with_te(parallelism_config=config, fsdp_plugin=accelerated.fsdp2())
    exact, over = llama(tie_word_embeddings=False), accelerator.torch_device_mesh
    with tempfile.TemporaryDirectory() as folder, loading_on_any_device():
        exact.config.save_pretrained(folder)
        torch.save(exact.state_dict(), Path(folder, "pytorch_model.bin"))
        model = LlamaForCausalLM.from_pretrained(folder, tp_plan="auto", tp_size=2, device_mesh=over).train()
    model, optimizer = prepared(accelerator, model)
    batches = [tokens(3, 7, seed).to(device()) for seed in range(2)]
    mine = batches[over["dp_shard"].get_local_rank()]
    for _ in range(2):
        optimizer.zero_grad()
        CALLS.clear()
        accelerator.backward((out := model(mine, labels=mine)).loss)
    assert CALLS["generic_gemm"] == 3 * 15 and (device() == "cuda" or CALLS["quantize"] >= 3 * 15)
    exact.to(device())
    sum(exact(batch, labels=batch).loss for batch in batches).backward()
    assert error(values(out.logits), exact(mine).logits) < 0.15
    got, want = (torch.cat([values(each.grad).flatten() for each in m.parameters()]) for m in (model, exact))
    assert error(got / got.norm(), want / want.norm()) < 0.2
    assert error(values(accelerator.clip_grad_norm_(model.parameters(), 1e9)), got.double().norm()) < 1e-4
    assert_each_parameter_trains(model, optimizer, optimizer.step)


cures("accelerate-tp-replicas", ranks="te_four", needs="transformers")(on_two_dimensions)
cures("transformers-tp-mesh", ranks="te_four", needs="accelerate")(on_two_dimensions)
