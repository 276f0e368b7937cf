"""What fp8bridge relies on in torch's private names. A failure here says which one a torch release has moved."""

import argparse
import copy
import gc
import importlib
import inspect
import io
import os
import pickle
import pickletools
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import mesh
from support import data, mlp
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from fp8bridge import _torch
from fp8bridge._torch import autograd, dispatch, dtensor, exporters, fsdp, modules, pickles, pytree, storages

aten = torch.ops.aten
needs_cpu_fsdp = pytest.mark.skipif(torch.__version__ < (2, 7), reason="FSDP2 needs a GPU before torch 2.7")


def test_every_name_has_a_contract():
    source = Path(__file__).read_text(encoding="utf-8")
    for info in pkgutil.iter_modules(_torch.__path__):
        text = inspect.getsource(importlib.import_module(f"{_torch.__name__}.{info.name}"))
        names = re.findall(r"^(?:def )?([a-zA-Z]\w*)(?:\(|(?:: \w+)? =)", text, re.MULTILINE)
        assert [name for name in names if not re.search(rf"\b{info.name}\.{name}\b", source)] == []


def test_function_modes_see_the_builtin_linear():
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, layer, x = [], nn.Linear(2, 2), torch.ones(2)
    with Watching() as mode:
        assert dispatch.innermost_function_mode() is mode
        layer(x)
    assert seen == [dispatch.LINEAR] and dispatch.innermost_function_mode() is None


def test_exporters():
    class Noting(nn.Module):
        def forward(self, x):
            return x + (1 if exporters.is_exporting() else 0)

    for module, name in (exporters.EXPORT, exporters.TRACE, exporters.TRACED_ONNX):
        first, *_ = inspect.signature(getattr(importlib.import_module(module), name)).parameters
        assert first in ("mod", "func", "model")
    x = torch.zeros(1)
    assert Noting()(x) == 0 and torch.compile(Noting(), backend="eager", fullgraph=True)(x) == 0
    assert torch.__version__ >= "2.16" or torch.jit.trace(Noting(), x, check_trace=False)(x) == 1  # then it is gone
    assert torch.__version__ < "2.7" or torch.export.export(Noting(), (x,), strict=False).module()(x) == 1


def test_autograd():
    x, seen, before = torch.ones(2, requires_grad=True), [], autograd.next_node_number()
    y = x * 2
    assert autograd.next_node_number() == before + 1

    def hook(grad):
        seen.append((autograd.in_backward(), autograd.running_node_number(), autograd.current_backward()))
        autograd.after_backward(lambda: seen.append(x.grad.tolist()))

    y.register_hook(hook)
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    assert seen[0][:2] == (True, before) and seen[0][2] != seen[2][2] and seen[1::2] == [[2, 2], [4, 4]]
    assert (autograd.in_backward(), autograd.running_node_number(), autograd.in_forward_mode()) == (False, -1, False)
    with forward_ad.dual_level():
        assert autograd.in_forward_mode()


def test_what_autograd_saves():
    x, number = torch.ones(2, requires_grad=True), autograd.next_node_number()
    y = x * 2
    assert autograd.number_of(y.grad_fn) == number < autograd.number_of(y.grad_fn.next_functions[0][0])
    y.detach()[:1].zero_()
    assert (autograd.version_of(x), autograd.version_of(y)) == (0, 1)
    assert autograd.exponent_of(x.pow(3).grad_fn) == 3
    assert autograd.shows_saved_tensor_hooks() or torch.__version__ < "2.8"
    if autograd.shows_saved_tensor_hooks():
        with torch.autograd.graph.saved_tensors_hooks(repr, str), torch.autograd.graph.saved_tensors_hooks(id, print):
            assert autograd.saved_tensor_hooks() == (id, print)
        assert autograd.saved_tensor_hooks() is None


def test_allocating_past_the_dispatcher():
    with torch.device("meta"):
        out = dispatch.empty_on_cpu((2, 3), (1, 2), torch.float8_e4m3fn)
    assert (out.shape, out.stride(), out.dtype, out.device.type) == ((2, 3), (1, 2), torch.float8_e4m3fn, "cpu")
    assert out.untyped_storage().nbytes() == 6 and out.untyped_storage().resizable() and not out.is_inference()
    with torch.inference_mode():
        assert dispatch.empty_on_cpu((2,), (1,), torch.float32).is_inference()


def test_subclasses():
    calls = []

    class Probe(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            with dispatch.without_torch_function():
                return func(*args, **kwargs or {})

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return dispatch.shell(cls, (2, 3), (1, 2), torch.float16, torch.device("cpu"))

    class Silent(Probe):
        __torch_function__ = dispatch.no_torch_function

    probe, silent = (dispatch.shell(cls, (2, 3), (1, 2), torch.half, torch.device("cpu")) for cls in (Probe, Silent))
    torch.abs(probe), torch.abs(silent)
    assert calls == [torch.abs, aten.abs.default, aten.abs.default]
    assert (silent.shape, silent.stride(), silent.storage_offset(), silent.dtype) == ((2, 3), (1, 2), 0, torch.half)
    assert [dispatch.is_parameter_attribute(name) for name in vars(nn.Parameter(silent))] == [True]


def test_ops():
    a, b = torch.ones(2), torch.ones(2)
    assert dispatch.is_composite(aten.linear.default) and not dispatch.is_composite(aten.mm.default)
    assert [each is b for each in dispatch.written_arguments(aten.add.out, (a, a), {"out": b})] == [True]
    assert len(dispatch.written_arguments(aten._foreach_mul_.Scalar, ([a, b], 2), {})) == 2
    assert dispatch.written_arguments(aten.view.default, (a, [2]), {}) == []
    with dispatch.below_autograd():
        assert not a.view(1, 2)._is_view()
    assert str(dispatch.collective_ops.wait_tensor) == f"{dispatch.COLLECTIVES}.wait_tensor"
    assert pytree.tree_leaves(pytree.tree_map_only(int, str, pytree.tree_map(abs, {"a": [-1, -2.0]}))) == ["1", 2.0]
    assert list(map(id, pytree.tree_tensors(((1, a), {"other": [b, None]})))) == [id(a), id(b)]

    class Mode(TorchDispatchMode):
        pass

    with Mode():
        assert dispatch.is_intercepted()
    assert not dispatch.is_intercepted()
    seen = []
    with torch.inference_mode():
        x = torch.ones(2, 2)
        with dispatch.ObservingOps(lambda func, args, kwargs, out: seen.append((func, out))):
            product = torch.nn.functional.linear(x, x)
    assert [func for func, _ in seen] == [torch.ops.aten.t.default, torch.ops.aten.mm.default]
    assert seen[-1][1] is product


def test_the_compiler_and_scaled_mm():
    def marked(mark):
        def function():
            pass

        return vars(mark(function))

    ours = marked(dispatch.constant_when_compiled)
    assert ours and ours.items() <= marked(torch.compiler.assume_constant_result).items()
    with torch.autocast("cpu"):
        assert dispatch.any_autocast()
    assert not dispatch.any_autocast()
    codes, one = torch.empty(32, 16, dtype=torch.float8_e4m3fn, device="meta"), torch.empty((), device="meta")
    options = {"bias": None, "out_dtype": torch.bfloat16, "use_fast_accum": True}
    assert dispatch.scaled_mm(codes, codes.t(), one, one, **options).shape == (32, 32)
    if torch.__version__ >= "2.11":
        stack, scales, ends = codes.expand(2, 32, 16).contiguous(), one.new_empty(2, 32), one.new_empty(2).int()
        assert dispatch.scaled_grouped_mm(codes, stack.mT, scales[0], scales, ends, out_dtype=torch.bfloat16).shape == (
            32,
            32,
        )


def test_modules():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(layer := nn.Conv1d(2, 2, 1))
    layer.register_buffer("passing", torch.ones(1), persistent=False)
    layer.register_forward_pre_hook(print)
    layer.register_full_backward_hook(repr)
    assert isinstance(layer, modules.Convolution) and modules.own_children(model) == {"0": layer}
    assert modules.own_parameters(layer)["weight"] is layer.weight
    assert set(modules.own_buffers(layer)) == modules.unsaved_buffers(layer) == {"passing"}
    assert [*modules.forward_pre_hooks(layer).values(), *modules.backward_hooks(layer).values()] == [print, repr]
    with nn.modules.module.register_module_parameter_registration_hook(print):
        assert print in modules.parameter_registration_hooks().values()
    wrappers = (torch.compile(model), checkpoint_wrapper(model))
    assert tuple(name for each in wrappers for name, _ in each.named_children()) == modules.WRAPPED
    assert modules.WRAPPED[0] == modules.COMPILED
    layer.register_forward_hook(print, always_call=True)
    modules.remove_forward_hook(layer, print)
    assert not (layer._forward_pre_hooks or layer._forward_hooks or layer._forward_hooks_always_called)
    modules.replace_call(model, call := lambda module, x: 2 * modules.original_call(module, x))
    layer._backward_hooks.clear()
    assert modules.replaced_call(model) is call and torch.equal(model(x := torch.ones(2, 3)), 2 * layer(x))
    replica = model._replicate_for_data_parallel()
    replica._modules["0"] = nn.Identity()
    assert torch.equal(replica(x), 2 * x)
    modules.replace_call(model, None)
    assert torch.equal(model(x), layer(x))
    modules.replace_tables(layer, {}, {})
    assert not [*layer.parameters(), *layer.buffers()]


def test_load_state_dict_runs_torchs_hooks():
    def calls(load):
        model, seen = nn.Sequential(mlp(2, 2, 2), nn.BatchNorm1d(2)), []
        for module in model.modules():
            module.register_load_state_dict_pre_hook(lambda _, state, prefix, *rest: seen.append((prefix, list(state))))
            module.register_load_state_dict_post_hook(lambda module, _: seen.append(type(module)))
        load(model, {key: torch.full_like(each, 3) for key, each in model.state_dict().items()})
        assert all((each == 3).all() for each in model.state_dict().values())
        with pytest.raises(RuntimeError, match="spare"):
            load(model, model.state_dict() | {"0.spare": torch.ones(1)})
        return seen

    assert calls(modules.load_state_dict) == calls(nn.Module.load_state_dict)


def test_storages():
    tensor = torch.ones(3)
    reference = storages.WeakStorage(tensor.untyped_storage())
    gc.collect()
    assert storages.revived(reference).data_ptr() == tensor.data_ptr()
    del tensor
    assert storages.revived(reference) is None


class Calling:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_pickles(tmp_path):
    def passes(value):
        return pickles.holds_only_data(pickle.dumps(value), argparse)

    assert passes({"scale": torch.ones(2), "recipe": argparse.Namespace(margin=1), "more": [None, 1.5]})
    marker = Calling(os.mkdir, str(tmp_path / "ran"))
    load, (storage,) = torch.ones(2).untyped_storage().__reduce__()
    file, ends = io.BytesIO(storage), [0]
    for _ in range(5):
        ends.append([position for _, _, position in pickletools.genops(file)][-1] + 1)
    assert len(storage) - ends[-1] == 8 + 8, "only a length and the bytes follow"
    torch.save(marker, zipped := io.BytesIO())
    nested = [
        Calling(load, each) for each in (zipped.getvalue(), *(storage[:end] + pickle.dumps(marker) for end in ends[:5]))
    ]
    assert not any(map(passes, (marker, *nested, Calling(getattr, argparse.Namespace, "__init__"), argparse.ngettext)))
    assert not (tmp_path / "ran").exists()


def dtensors():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    over = mesh(first=2, second=1)
    spread = distribute_tensor(data(4, 3), over["first"], [Shard(0)])
    assert dtensor.local_shard(spread) is dtensor.local_shard(spread) and dtensor.local_shard(spread).shape == (2, 3)
    halved = dtensor.with_local_shard(spread, dtensor.local_shard(spread).half())
    assert halved.dtype == torch.float16 and torch.equal(halved.full_tensor(), data(4, 3).half())
    assert dtensor.all_reduce(torch.tensor([dist.get_rank()]), "max", over, 0).tolist() == [1]
    pending = spread.redistribute(placements=[Replicate()], async_op=True).to_local()
    assert type(pending) is not torch.Tensor and type(dtensor.arrived(pending)) is torch.Tensor
    assert torch.equal(dtensor.arrived(pending), data(4, 3))
    assert dtensor.root_mesh(over["first"]) == over and dtensor.can_combine(over["first"], over["second"])
    dtensor.flatten(over, "both")
    assert over["both"].size() == 2 and "cpu" in dtensor.device_types(dist.group.WORLD)
    dtensor.private_store("contract").set(str(dist.get_rank()), "here")
    assert dtensor.private_store("contract").get(str(1 - dist.get_rank())) == b"here"


def test_dtensors(two):
    two.run(dtensors)


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = mlp(4, 4)
    assert not modules.has_fsdp1(model) and not fsdp.is_managed(model[0])
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    assert modules.has_fsdp1(wrapped) and getattr(wrapped, modules.FSDP1_WRAPPED) is model and fsdp.is_managed(model[0])
    assert "delattr(" in inspect.getsource(importlib.import_module(fsdp.FSDP1_PARAMETER_MODULE))


def test_fsdp1(two):
    two.run(fsdp1)


class Doubling:
    def __init__(self, record):
        self.record = record

    def fsdp_pre_all_gather(self, mesh):
        return (fsdp.shard(self.record).half() * 2,), None

    def fsdp_post_all_gather(self, outputs, notes, dtype, *, out=None):
        return outputs[0].float(), ()


def fsdp2():
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = mlp(4, 4, 4)
    model[2].weight, whole = model[0].weight, model[0].weight.detach().clone()
    fsdp.fully_shard()(model, mesh=mesh())
    (group,), record, root = fsdp.own_groups(model), fsdp.records(model)[model[0], "weight"], model._get_fsdp_state()
    assert type(record) is importlib.import_module(fsdp.RECORD_MODULE).FSDPParam and fsdp.groups_of(root) == [group]
    assert fsdp.is_wrapped(model) and not fsdp.is_wrapped(model[0]) and fsdp.is_managed(model[0])
    fsdp.disown(twin := copy.deepcopy(model[0]))
    assert not fsdp.is_managed(twin)
    assert list(fsdp.holders(record)) == [(model[0], "weight"), (model[2], "weight")] and fsdp.tp_spec(record) is None
    assert (fsdp.shard_count(record), fsdp.gathered_shape(record), fsdp.shard(record).shape) == (2, (4, 4), (2, 4))
    assert fsdp.reshards_in_one_step(record) and fsdp.gathered_buffers(record) == []

    seen = []
    model[0].register_forward_pre_hook(lambda layer, _: fsdp.reshard_around(layer))  # which must do nothing here
    model[0].register_forward_pre_hook(lambda layer, _: seen.append((fsdp.is_in_forward(root), layer.weight.clone())))

    def gathers():
        with torch.no_grad():
            model(data(1, 4))
        fsdp.reshard(model)
        assert seen[-1][0] and not fsdp.is_in_forward(root) and model[0].weight is record.sharded_param
        return seen[-1][1]

    assert torch.equal(gathers(), whole) and [each.dtype for each in fsdp.gathered_buffers(record)] == [torch.float32]
    assert fsdp.groups_under(root) == [group] and not fsdp.is_gathering(group)
    handle = model.unshard(async_op=True)
    assert fsdp.is_gathering(group)
    handle.wait()
    fsdp.reshard_around(twin)
    assert model[2].weight is not record.sharded_param
    fsdp.reshard_around(model[2])
    assert model[2].weight is record.sharded_param
    fsdp.forget_gathered(record)
    assert fsdp.gathered_buffers(record) == []
    fsdp.replace(record, nn.Parameter(model[0].weight.detach() * 3))
    assert torch.equal(gathers(), whole * 3) and model[2].weight is model[0].weight
    fsdp.gather_from(record, stand_in := Doubling(record))
    assert torch.equal(gathers(), (whole * 3).half().float() * 2) and vars(record)[fsdp.STAND_IN] is stand_in
    fsdp.gather_from_shard(record)
    assert torch.equal(gathers(), whole * 3)

    over = mesh(dp_shard=1, tp=2)
    split = fsdp.fully_shard()(
        parallelize_module(nn.Linear(4, 4), over["tp"], ColwiseParallel()), mesh=over["dp_shard"]
    )
    assert fsdp.tp_spec(fsdp.records(split)[split, "weight"]).placements[0].is_shard(0)
    assert fsdp.replicate() is not None or torch.__version__ < (2, 11)


@needs_cpu_fsdp
def test_fsdp2(two):
    two.run(fsdp2)


def test_a_transform_is_seen_and_can_be_left():
    def function(x):
        with autograd.outside_transforms():
            seen.append(torch.ones(1).data_ptr() > 0)
        seen.append(autograd.in_transform())
        return x.sum()

    seen = []
    torch.func.grad(function)(torch.ones(1))
    assert seen == [True, True] and not autograd.in_transform()


def test_the_running_node_is_a_functions_ctx():
    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.note = "kept"
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(autograd.running_node().note)
            return grad

    seen = []
    Noting.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == ["kept"] and autograd.running_node() is None


def test_the_forward_hooks_of_a_module_and_of_all():
    layer, every = nn.ReLU(), nn.modules.module
    with layer.register_forward_pre_hook(min), layer.register_forward_hook(max):
        assert modules.forward_hooks(layer) == [min, max]
    with every.register_module_forward_pre_hook(min), every.register_module_forward_hook(max):
        assert {min, max} <= set(modules.forward_hooks(None))


def handed_over():
    wrapper, x = nn.Sequential(inner := mlp(16, 16), nn.Linear(16, 16)), data(2, 16)
    want = inner(x)
    fsdp.fully_shard()(wrapper, mesh=mesh(), reshard_after_forward=True)(x)
    fsdp.hand_over(wrapper, inner)
    assert torch.equal(inner(x), want) and {module for module, _ in fsdp.records(inner)} == {inner[0]}
    assert type(wrapper).__bases__[0].__module__.startswith(fsdp.PACKAGE.rpartition(".")[0])


@needs_cpu_fsdp
def test_the_root_can_be_handed_to_an_inner_module(two):
    two.run(handed_over)
