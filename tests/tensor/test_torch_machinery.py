"""FP8 weights through torch's own checkpoints, state dicts, pickles and swaps."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import mesh, values
from support import STORED, data, error, label, mlp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import fp8bridge
from fp8bridge.parallel.dtensors import local_part

pytestmark = pytest.mark.expects_warning("The same recipe runs on fp8bridge's")

ALL_GATHER = {"torchao's wrapper for the FP8 all-gather": "wrapper"}
every = pytest.mark.parametrize(
    "options", [STORED[0], STORED[1], STORED[3], STORED[5], STORED[7], ALL_GATHER], ids=label
)
X = data(5, 144)


def make(options, seed=0, device="cpu", sharded=False):
    """Two ranks cut a block of 128, and hold unequal shards of the second layer."""
    model = mlp(144, 208, 17, seed=seed).to(device)
    if options == ALL_GATHER:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        fp8bridge.patch()
        convert_to_float8_training(model, config=Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True))
    else:
        fp8bridge.prepare(model, **options)
    return fully_shard(model, mesh=mesh(), reshard_after_forward=True) if sharded else model


@torch.no_grad()
def assert_same(model, source):
    assert type(local_part(model[0].weight)) is type(local_part(source[0].weight)) is not nn.Parameter
    assert all(torch.equal(values(a), values(b)) for a, b in zip(model.parameters(), source.parameters(), strict=True))
    torch.testing.assert_close(model(X), source(X), rtol=1e-5, atol=1e-6)


def distributed_checkpoints(options, folder):
    savers = {
        "sync": lambda state, path: dcp.save(state, checkpoint_id=path),
        "async": lambda state, path: dcp.async_save(state, checkpoint_id=path),
        "async, by the writer": lambda state, path: dcp.async_save(state, storage_writer=dcp.FileSystemWriter(path)),
    }
    for sharded in (False, True):
        for name, save in savers.items():
            source, target = make(options, 0, sharded=sharded), make(options, 1, sharded=sharded)
            pending = save(source.state_dict(), path := folder / f"{name}{sharded}")
            source[0].weight.data.zero_()  # training goes on while the copy is written
            if name != "sync":
                pending.result()
            dcp.load(state := target.state_dict(), checkpoint_id=path)
            target.load_state_dict(state)
            assert_same(target, make(options))
            size = sum(each.stat().st_size for each in path.glob("*.distcp"))
            assert options == ALL_GATHER or size < 2 * 144 * 208, name


@every
def test_distributed_checkpoints(two, options, tmp_path):
    two.run(distributed_checkpoints, options, tmp_path)


def full_state_dicts(options):
    want = make(options)
    gathered = get_model_state_dict(make(options, sharded=True), options=StateDictOptions(full_state_dict=True))
    for state in (mlp(144, 208, 17).state_dict(), want.state_dict(), gathered):
        for broadcast in (False, True):
            for device, sharded in (("cpu", True), ("meta", True), ("cpu", False), ("meta", False)):
                target, given = make(options, 1, device, sharded), {} if broadcast and dist.get_rank() else dict(state)
                how = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
                set_model_state_dict(target, copy.deepcopy(given), options=how)
                assert_same(target, want)
    plain, how = fully_shard(mlp(144, 208, 17, seed=1), mesh=mesh()), StateDictOptions(True, broadcast_from_rank0=True)
    set_model_state_dict(plain, {} if dist.get_rank() else want.state_dict(), options=how)
    assert torch.equal(values(plain[0].weight), values(want[0].weight))


@every
def test_full_and_broadcast_state_dicts(two, options):
    two.run(full_state_dicts, options)


@every
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_loading_by_assignment(options, device):
    target = make(options, 1, device)
    target.load_state_dict(make(options).state_dict(), assign=True)
    assert_same(target, make(options))


@every
@pytest.mark.parametrize("weights_only", [True, False])
def test_map_location_in_all_its_forms(options, weights_only):
    def load(where):
        return torch.load(io.BytesIO(file.getvalue()), where, weights_only=weights_only)

    source = make(options)
    torch.save(source.state_dict(), file := io.BytesIO())
    for where in ("cpu", torch.device("cpu"), {"cuda:0": "cpu"}, lambda storage, _: storage, lambda *_: None):
        (target := make(options, 1)).load_state_dict(load(where))
        assert_same(target, source)
    for where in ("meta", {"cpu": "meta"}):
        weight = load(where)["0.weight"]
        assert weight.is_meta and all(getattr(weight, name).is_meta for name in weight.__tensor_flatten__()[0])


@contextlib.contextmanager
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@every
def test_swapping_tensors(options):
    first, second = make(options, 0), make(options, 1)
    for model in (first, second):
        model(X)
    for a, b in zip(first.parameters(), second.parameters(), strict=True):
        torch.utils.swap_tensors(a, b)
    assert_same(second, make(options, 0))
    weight = first[0].weight
    with swapping():
        first.load_state_dict(mlp(144, 208, 17).state_dict())
        assert_same(first, second)
        first.load_state_dict(make(options, 2).state_dict(), assign=True)
        assert_same(first.double().float(), make(options, 2))
    assert first[0].weight is weight


def test_plain_pickle_and_a_shallow_copy():
    weight = make(STORED[3])[0].weight
    first, second = pickle.loads(pickle.dumps([weight[5:], weight[5:].view(-1)[3:]]))
    assert torch.equal(first, weight[5:]) and torch.equal(second, weight[5:].view(-1)[3:])
    first.zero_()
    assert second.any(), "as for floats, plain pickle shares nothing"
    copy.copy(weight).data.zero_()
    assert not weight.any()


@pytest.mark.parametrize("options", [STORED[0], STORED[4]], ids=label)
def test_assigning_data_leaves_earlier_views_alone(options):
    weight = make(options)[0].weight
    view, before = weight.data[3:], weight.dequantize()
    weight.data = before * 2
    assert torch.equal(view, before[3:]) and error(weight.dequantize(), before * 2) < 1e-6
    assert isinstance(weight, nn.Parameter)
