"""Whole workflows on a device that refuses a mix of devices, as CUDA does, against the same ones on the CPU."""

import copy
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from expert_checks import moe
from ranks import mesh, values
from support import ROOT, data, error, llama, mlp, tokens, with_lora
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8bridge
from fp8bridge.kernels import devices, plans

sys.path.append(str(ROOT / "tests" / "project"))
import test_examples
import test_manual

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.expects_warning("The same recipe runs on", "FP8 will be slower", "has no tokenizer", "of the weights"),
]

IDS = tokens(2, 16)
OPTIONS = [
    {"backend": backend, "mode": mode}
    for backend in ("native", "torchao", "modelopt")
    for mode in ("train", "inference")
]
OPTIONS += [{"backend": "modelopt", "mode": mode, "sparsity": "2:4"} for mode in ("train", "inference")]
OPTIONS += [
    {"backend": backend, "mode": "inference", "recipe": "tensorwise", "calibration": [IDS]}
    for backend in ("native", "modelopt")
]


def here():
    return torch.device("sim", dist.get_rank())


def parts(tensor):
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    inner = (getattr(tensor, name) for name in names)
    return [tensor, *(part for each in inner if isinstance(each, torch.Tensor) for part in parts(each))]


def assert_all_on(model, device):
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        assert {part.device for part in parts(tensor)} == {device}, name


def step(model, device):
    out = model(IDS.to(device), labels=IDS.to(device), use_cache=False)
    out.loss.backward()
    return out.logits.cpu(), values(model.get_decoder().norm.weight.grad).cpu()


def starting_on(start, options, dimension, folder):
    on_cpu = fp8bridge.prepare(llama(), **options)
    fp8bridge.save(on_cpu, saved := folder / str(dist.get_rank()))
    everyones = folder / "0"
    dist.barrier()
    with torch.device("meta" if start == "meta" else "cpu"):
        model = llama().to(here()) if start == "device" else llama()
    sharding = {"mesh": mesh(**{dimension: 2})} if dimension else {}
    fp8bridge.prepare(model, **options | sharding | ({"calibration": None} if start == "meta" else {}))
    if start == "meta":
        with here():
            fp8bridge.load(model, everyones if dimension else saved)
    assert_all_on(model if dimension else model.to(here()), here())
    for got, want in zip(step(model, here()), step(on_cpu, "cpu"), strict=True):
        assert error(got, want) < (0.1 if dimension == "tp" else 1e-4)  # split sums flip roundings
    assert all(each.device == here() for _, each in fp8bridge.export_tensors(model))


@pytest.mark.pairwise(quick=0)
@pytest.mark.parametrize("start", ["cpu", "device", "meta"])
@pytest.mark.parametrize("dimension", [None, "dp_shard", "tp"])
@pytest.mark.parametrize(
    "options", OPTIONS, ids=lambda each: "-".join(v if isinstance(v, str) else k for k, v in each.items())
)
def test_a_model_runs_wherever_it_starts(sim_two, start, options, dimension, tmp_path):
    sim_two.run(starting_on, start, options, dimension, tmp_path)


def sharded_by_hand(backend):
    model, x = fp8bridge.prepare(mlp(64, 64), backend, mode="inference"), data(8, 64)
    want = model(x)
    (out := fully_shard(model, mesh=mesh())(x.to(here()))).sum().backward()
    assert error(out.cpu(), want) < 1e-5 and not model[0].weight.requires_grad and model[0].bias.grad is not None


@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_fully_shard_moves_stored_weights_and_leaves_them_frozen(sim_two, backend):
    sim_two.run(sharded_by_hand, backend)


def merged_when_sharded(adapter_first, folder):
    def adapted(**sharding):
        torch.manual_seed(1)
        base = llama() if adapter_first else fp8bridge.prepare(llama(), mode="inference", **sharding)
        return fp8bridge.prepare(with_lora(base), mode="inference", **sharding)

    model, whole = adapted(mesh=mesh()), adapted()
    for name, each in model.named_parameters():
        if "lora_" in name:
            whole.get_parameter(name).data.copy_(values(each))
    model(IDS.to(here()), labels=IDS.to(here())).loss.backward()
    merged, want = model.merge_and_unload(), whole.merge_and_unload()(IDS).logits
    assert error(merged(IDS.to(here())).logits.cpu(), want) < 0.02
    fp8bridge.export(merged, folder, kv_cache=[IDS])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=fp8bridge.Fp8Config())
    assert error(loaded(IDS).logits, want) < 0.02


@pytest.mark.parametrize("adapter_first", [False, True])
def test_after_a_sharded_merge_the_model_runs_and_exports(sim_two, adapter_first, tmp_path):
    sim_two.run(merged_when_sharded, adapter_first, tmp_path)


def with_amaxes_from_the_cpu(mode, folder):
    def build(**options):
        model = mlp(64, 64, 64)
        model[2].to(here()).register_forward_pre_hook(lambda module, args: args[0].to(here()))
        return fp8bridge.prepare(model, "modelopt", mode=mode, recipe="tensorwise", **options)

    calibrated, x = build(calibration=[data(8, 64)]), data(8, 64)
    fp8bridge.save(calibrated, folder)
    fp8bridge.load(from_file := build(), folder)
    (from_state := build()).load_state_dict({key: each.cpu() for key, each in calibrated.state_dict().items()})
    for model in (from_file, from_state):
        assert_all_on(model[0], torch.device("cpu"))
        assert_all_on(model[2], here())
        assert torch.equal(model(x), calibrated(x))


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_each_amax_is_loaded_beside_its_layer(sim_one, mode, tmp_path):
    sim_one.run(with_amaxes_from_the_cpu, mode, tmp_path)


def as_an_h100(mode, recipe):
    floats = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 64)).bfloat16()
    x, card = data(24, 128).bfloat16(), {"capability": lambda device: 90 * (device.type == "sim"), "HAS_TRITON": False}
    want = fp8bridge.prepare(copy.deepcopy(floats), "torchao", mode=mode, recipe=recipe)(x)
    with mock.patch.multiple(devices, **card), mock.patch.dict(plans.KNOWN, clear=True):
        got = fp8bridge.prepare(floats.to(here()), "torchao", mode=mode, recipe=recipe)(x.to(here()))
    assert error(got.cpu(), want) < 0.03


@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_own_kernels_with_a_weight_of_one_block(sim_one, mode, recipe):
    sim_one.run(as_an_h100, mode, recipe)


def on_this_device(code):
    """Rewrites a script for GPUs so that it takes the simulated device for one."""
    code = code.replace(
        "quantization_config=", "use_kernels=False, quantization_config="
    )  # the Hub's kernels refuse an unknown device
    code = re.sub(r'"cuda"|(?<=device_map=)"auto"', '"sim"', code).replace("torch.cuda.", "torch.sim.")
    return code.replace("enable_model_cpu_offload()", 'enable_model_cpu_offload(device="sim")')


def without_a_group_of_its_own():
    return mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT)


def guide_runs(name, model, folder, shows):
    code = on_this_device("\n".join(test_manual.snippets(f"docs/guides/{name}.md")))
    with without_a_group_of_its_own(), torch.compiler.set_stance("force_eager"):
        output = test_manual.output_of(code, folder, names := {"name": model})
    assert next(names["model"].parameters()).device == here()
    losses = test_manual.losses(output)
    assert dist.get_rank() or (shows in output and (not losses or min(losses[1:]) < losses[0])), output


def test_the_guides(sim_one, sim_two, tiny_model, tmp_path):
    fp8bridge.export(fp8bridge.prepare(test_manual.pretrained(tiny_model), mode="inference"), tmp_path / "fp8")
    experts = test_manual.with_tokenizer(tiny_model, tmp_path / "moe")
    moe(vocab_size=test_manual.pretrained(tiny_model).config.vocab_size).save_pretrained(experts)
    sim_one.run(guide_runs, "lora-on-an-fp8-checkpoint", tmp_path / "fp8", tmp_path, "loss")
    sim_one.run(guide_runs, "mixture-of-experts", experts, tmp_path, "A mixture of experts is")
    sim_two.run(guide_runs, "train-on-many-gpus", tiny_model, tmp_path, "gathered as fp8")


def example_runs(examples, name, *arguments):
    sys.modules.pop("launching", None)  # an earlier test's copy, whose folder is gone
    with mock.patch.object(test_examples, "EXAMPLES", examples):
        test_examples.runs(name, *arguments, *test_examples.QUICKLY, "--length", 16, falls_by=0.02)
    assert sys.modules["launching"].DEVICE == "sim"


@pytest.mark.parametrize("name", ["finetune_fsdp", "finetune_fp8_checkpoint", "lora_fsdp", "moe", "train_2d"])
def test_an_example(sim_two, name, tiny_model, tmp_path):
    for path in (each for each in (ROOT / "examples").iterdir() if each.is_file()):
        code = on_this_device(path.read_text(encoding="utf-8")).replace(
            "bfloat16", "float32"
        )  # which a CPU is quicker in
        (tmp_path / path.name).write_text(code, encoding="utf-8")
    if name == "finetune_fp8_checkpoint":
        fp8bridge.export(
            fp8bridge.prepare(test_manual.pretrained(tiny_model), mode="inference"), tiny_model := tmp_path / "fp8"
        )
    folders = {"finetune_fsdp": ("checkpoint", "export", "output"), "moe": (), "train_2d": ()}.get(name, ("output",))
    options = [part for each in folders for part in (f"--{each}", tmp_path / each)] + ["--tp", 2] * (name == "train_2d")
    sim_two.run(example_runs, tmp_path, f"{name}.py", tiny_model, *options)
