"""What a step would do on a GPU, seen on meta and fake CUDA tensors: its launches, its devices and its host syncs."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import backward
import pytest
import torch
import torch.distributed as dist
import traffic
from expert_checks import moe
from support import EVERY, STORED, label, llama, mlp
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore

import fp8bridge
from fp8bridge import Fp8Warning
from fp8bridge._torch import fsdp
from fp8bridge.kernels import devices
from fp8bridge.kernels.scaling import PER_ROW, PER_TENSOR, Cast
from fp8bridge.parallel import agreement, dtensors
from fp8bridge.planning.state import State

pytest.importorskip("triton", reason="Triton is built for Linux only")
from pretend_gpu import Watcher, as_h100, watching

BF16 = torch.bfloat16
recipes = pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])


@pytest.fixture
def mesh(monkeypatch):
    """Makes meshes of meta devices over torch's fake process group, as its rank 1."""
    handle = SimpleNamespace(**vars(torch.cpu) | {"current_device": lambda: None})
    monkeypatch.setattr(torch, "meta", handle, raising=False)  # FSDP asks it for streams and events
    monkeypatch.setattr(agreement.MeshChannel, "gather", lambda self, value: {0: value})
    monkeypatch.setattr(agreement.MeshChannel, "broadcast", lambda self, value: value)
    group = sys.modules[f"{fsdp.RECORD_MODULE}_group"].FSDPParamGroup
    monkeypatch.setattr(group, "_validate_no_meta_params", lambda self: None)

    def make(**sizes):
        ranks = torch.arange(torch.Size(sizes.values()).numel()).view(*sizes.values())
        dist.init_process_group("fake", rank=1, world_size=ranks.numel(), store=FakeStore())
        made = DeviceMesh("cpu", ranks, mesh_dim_names=tuple(sizes))
        made._device_type = "meta"
        return made

    with as_h100("meta"):
        yield make
    if dist.is_initialized():
        dist.destroy_process_group()


def second_step(model, x):
    """The first also sets things up."""
    for _ in range(2):
        with watching() as seen:
            out = model(x)
            out = getattr(out, "logits", out)
            out.backward(torch.empty_like(out)) if out.requires_grad else None
        model.zero_grad()
    return seen


def linear(outputs=1024, dtype=BF16):
    return nn.Sequential(nn.Linear(512, outputs, bias=False, device="meta", dtype=dtype))


def activations(width=512):
    return torch.empty(2, 64, width, device="meta", dtype=BF16, requires_grad=True)


@recipes
def test_a_linear_alone_takes_ten_launches(mesh, recipe):
    seen = second_step(fp8bridge.prepare(linear(), recipe=recipe), activations())
    assert len(seen.launches) == (7 if recipe == "blockwise" else 10), seen.launches


@recipes
@pytest.mark.parametrize(("ranks", "dtype"), [(2, BF16), (16, torch.float32)], ids=["bf16", "cut blocks, fp32 shards"])
def test_and_at_most_twelve_under_fsdp(mesh, recipe, ranks, dtype):
    options = {"mp_policy": MixedPrecisionPolicy(param_dtype=BF16), "reshard_after_forward": True}
    model = fp8bridge.prepare(linear(dtype=dtype), mesh=mesh(dp_shard=ranks), recipe=recipe, fsdp=options)
    seen = second_step(model, activations())
    assert fp8bridge.report(model).layers[0].gathered == "fp8" and 6 < len(seen.launches) <= 12, seen.launches
    assert len(seen.collectives) == (recipe == "tensorwise" or (recipe, ranks) == ("blockwise", 16))


@recipes
@pytest.mark.parametrize("style", ["colwise", "rowwise"])
def test_or_under_tensor_parallelism(mesh, recipe, style):
    model = fp8bridge.prepare(linear(), mesh=mesh(tp=2), recipe=recipe, tp_plan={"0": style})
    seen = second_step(model, activations(512 if style == "colwise" else 256))
    launches = 7 if recipe == "blockwise" else 11 if recipe == style == "rowwise" else 10
    assert (len(seen.launches), len(seen.collectives)) == (launches, 0 if recipe == "blockwise" else 2), seen.launches


CEILINGS = {
    "Training, 4096 to 14336": (1.6, 1.6, 1.6, 0.8),
    "The same, from fp32 weights": (1.55,),
    "Training, Llama-8B's q, k and v": (1.48,),
    "Training, Qwen3-30B-A3B's experts": (0.9, 0.9, 1.05),
    "Training, Mixtral's experts": (1.4,),
    "Frozen under LoRA, 4,096 tokens": (0.9, 1.2),
    "The same, with FP8 gradients": (1.6, 1.6),
}


@pytest.mark.parametrize("title", CEILINGS)
def test_the_bytes_and_launches_leave_room_to_beat_bf16(title):
    (work,) = (each for each in traffic.WORK if each.title == title)
    for recipe, least in zip(work.recipes, CEILINGS[title], strict=True):
        ours, dense = traffic.costs(work, recipe)
        assert dense.seconds / ours.seconds >= least and ours.launches <= (8 if work.mode == "inference" else 60)


@pytest.mark.parametrize("tokens", [512, 2048, 8192, 16384])
def test_a_llama_block_holds_no_more_than_in_bf16(tokens):
    floats = backward.held_by_a_block(tokens, None)
    for recipe in ("tensorwise", "rowwise", "blockwise", "mxfp8"):
        assert floats / 2 < backward.held_by_a_block(tokens, recipe) <= floats


def test_one_launch_measures_all_weights(mesh):
    model = fp8bridge.prepare(mlp(512, 256, 128, 64, dtype=BF16).to("meta"), mesh=mesh(dp_shard=2))
    assert second_step(model, activations()).launches.count("_shards_amax") == 1


@pytest.mark.parametrize("options", [each for each in EVERY if each["backend"] == "native"], ids=label)
@pytest.mark.parametrize(
    ("build", "sizes"), [(llama, {"dp_shard": 2, "tp": 2}), (moe, {"dp_shard": 2})], ids=["llama", "experts"]
)
@pytest.mark.expects_warning("cut its blocks")
def test_a_sharded_model_mixes_no_devices_and_never_waits(mesh, options, build, sizes):
    with torch.device("meta"):
        model, ids = build(num_hidden_layers=1).to(BF16), torch.zeros(2, 16, dtype=torch.int64)
        mask = torch.zeros(2, 1, 16, 16, dtype=BF16)
    fp8bridge.prepare(model, mesh=mesh(**sizes), **options)
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, {"attention_mask": mask}), with_kwargs=True)
    assert len(second_step(model, ids).launches) >= 6


@pytest.mark.parametrize(
    "options", [each for each in EVERY if each["recipe"] != "blockwise" or each["backend"] == "native"], ids=label
)
@pytest.mark.expects_warning("The same recipe runs on fp8bridge's")
def test_a_forward_on_fake_cuda_tensors(options):
    model = fp8bridge.prepare(mlp(64, 48, 32, dtype=BF16), **options).requires_grad_(False)
    state = model.state_dict()
    with as_h100("cuda"), FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        on_cuda = {name: on_fake_cuda(each) for name, each in state.items()}
        x = torch.empty(32, 64, dtype=BF16, device="cuda")
        with Watcher() as seen:
            out = torch.func.functional_call(model, on_cuda, (x,))
    assert (out.device.type, out.shape) == ("cuda", (32, 32)) and (seen.launches or options["backend"] == "torchao")


def on_fake_cuda(tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
    names, notes = tensor.__tensor_flatten__()
    parts = {name: on_fake_cuda(getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(parts, notes, tensor.shape, tensor.stride())


def test_the_watcher_has_teeth(mesh):
    x, peers = torch.empty(4, 4, device="meta"), dtensors.Peers(mesh(tp=2), 0)
    for mistake, message in (
        (lambda: x * torch.ones(4), "mixes devices"),
        (lambda: peers.maximum_of_bits(torch.zeros(1, dtype=torch.int32)), "got a CPU tensor"),
        (lambda: fp8bridge.kernels.scaling.has_nan_codes(x.to(torch.float8_e4m3fn)), "waits for the device"),
    ):
        with pytest.raises(AssertionError, match=message), watching():
            mistake()


def test_objects_travel_through_the_models_own_gpu():
    """A DDP script need not call `set_device`, and NCCL would then send every rank's objects through GPU 0."""
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    current, seen = [], []

    @contextlib.contextmanager
    def entered(device):
        current.append(device)
        yield
        current.pop()

    def collective(*args, **kwargs):
        seen.append(list(current))
        if isinstance(args[0], list) and len(args[0]) == 2:
            args[0][:] = [{0: None}, args[1]]

    try:
        model = nn.parallel.DistributedDataParallel(mlp(4, 4), init_sync=False)
        model.device = torch.device("cuda", 1)
        names = ("gather_object", "broadcast_object_list")
        with (
            mock.patch.object(torch.cuda, "device", entered),
            mock.patch.multiple(dist, **dict.fromkeys(names, collective)),
        ):
            state = State(model)
            agreement.gather_objects(state.mesh, None)
            channel = agreement.MeshChannel(state.mesh, state.stage)
            channel.gather(None), channel.broadcast(None)
    finally:
        dist.destroy_process_group()
    assert seen == [[model.device]] * 4


@pytest.mark.parametrize(
    ("capability", "version", "kernel"),
    [
        (89, "2.6.0", "triton"),
        (89, "2.7.0", "triton + scaled_mm"),
        (90, "2.5.1", "triton + scaled_mm"),
        (120, "2.13.0", "triton"),
    ],
)
def test_row_scales_go_to_torch_only_where_it_has_them(capability, version, kernel, monkeypatch):
    monkeypatch.setattr(devices, "capability", lambda device: capability)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    cuda, by_row, whole = torch.device("cuda"), Cast(PER_ROW), Cast(PER_TENSOR)
    assert {fp8bridge.kernels.choose(cuda, a, by_row).name for a in (by_row, whole)} == {kernel}
    assert fp8bridge.kernels.choose(cuda, whole, whole).name == "triton + scaled_mm"


@pytest.mark.parametrize(
    ("capability", "options", "cause"),
    [
        (80, {}, "sm80 has no FP8 tensor cores"),
        (0, STORED[0], "kernels only for NVIDIA"),
        (80, STORED[0], None),
        (90, {}, None),
        (90, {"recipe": "mxfp8"}, "on sm90 MXFP8 is multiplied in bf16"),
        (100, {"recipe": "mxfp8"}, None),
    ],
)
def test_prepare_says_once_where_fp8_is_slower_than_bf16(capability, options, cause, monkeypatch, recwarn):
    monkeypatch.setattr(devices, "capability", lambda device: capability * (device.type == "cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # a model on meta is then bound for the GPU
    with torch.device("meta"):
        model = mlp(32, 32, 32)
    fp8bridge.prepare(fp8bridge.prepare(model, **options), **options)
    said = [str(each.message) for each in recwarn if each.category is Fp8Warning]
    assert [cause in each and "slower than bf16" in each for each in said] == [True] * (cause is not None)


@pytest.mark.parametrize(
    ("architecture", "kernel"), [("gfx942:sramecc+", "triton"), ("gfx950", "triton"), ("gfx90a", "reference")]
)
def test_instinct_cards_get_the_triton_kernels(architecture, kernel, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(gcnArchName=architecture))
    for name in ("_read_instinct", "_read_capability"):
        monkeypatch.setattr(devices, name, getattr(devices, name).__wrapped__)
    card = torch.device("cuda", 0)
    assert fp8bridge.kernels.choose(card, Cast(PER_ROW), Cast(PER_ROW)).name == kernel
    assert (devices.slowness(card, True, "rowwise") is None) == (kernel == "triton")
