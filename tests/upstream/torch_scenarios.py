"""The failures that the patches for torch and transformers cure. test_patches.py runs them."""

import importlib
import io
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import mesh
from scripts import cures, quantize, shard
from support import data, error, held_bytes, llama, mlp, tokens

import fp8bridge
from fp8bridge import kernels
from fp8bridge._torch import fsdp
from fp8bridge.tensor.native import Fp8Tensor
from fp8bridge.tensor.recipes import STORAGE
from fp8bridge.tensor.wrappers import is_fp8

X = data(5, 256)


@cures("torch-fsdp-stored", "floats", ranks="two")
def sharding_a_stored_weight():
    model = shard(quantize(mlp(256, 64)))
    assert held_bytes(model[0].weight) <= 1.1 * 256 * 64 / 2, "floats"
    assert torch.equal(model(X), quantize(mlp(256, 64))(X))


@cures("torch-fsdp-move", "unfrozen")
def moving_a_stored_weight():
    weight = fp8bridge.prepare(mlp(32, 32), mode="inference")[0].weight
    importlib.import_module(f"{fsdp.PACKAGE}._fsdp_init")._move_states_to_device([weight], [], torch.device("meta"))
    assert weight.is_meta and not weight.requires_grad, "unfrozen"


@cures("torch-tp-stored", "its own part", ranks="two")
def splitting_a_stored_layer_by_hand():
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

    model, whole = (quantize(mlp(256, 64), "tensor") for _ in range(2))
    parallelize_module(model, mesh(), {"0": RowwiseParallel(input_layouts=Replicate())})
    assert error(model(X), whole(X)) < 1e-5, "each rank scaled its own part"


@cures("torch-async-save", "not the weights", ranks="two")
def saving_in_the_background():
    source, target, folder = quantize(mlp(256, 64)), quantize(mlp(256, 64, seed=1)), tempfile.TemporaryDirectory()
    dist.broadcast_object_list(path := [folder.name])
    writer = dcp.FileSystemWriter(path[0])
    dcp.async_save(source.state_dict(), storage_writer=writer).result()
    dcp.load(target.state_dict(), checkpoint_id=path[0])
    size = sum(each.stat().st_size for each in Path(path[0]).glob("*.distcp"))
    dist.barrier()
    assert size < 2 * 256 * 64 and torch.equal(target(X), source(X)), "not the weights"


@cures("torch-dcp-input-scales", "no scale", ranks="two")
def converting_a_calibrated_weight():
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    def stored(scale):
        recipe = STORAGE["tensorwise"]._replace(input_scale=scale)
        return Fp8Tensor(kernels.quantize(X, recipe.weight), recipe)

    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(path := [folder])
        dcp.save({"weight": stored(0.5)}, checkpoint_id=path[0])
        dcp.load(state := {"weight": stored(2.0)}, checkpoint_id=path[0])
        dcp_to_torch_save(path[0], f"{folder}/whole.pt")
        whole = torch.load(f"{folder}/whole.pt", weights_only=True)
        dist.barrier()
    assert state["weight"].recipe.input_scale == 0.5 and whole.get("weight_input_scale") == 0.5, "no scale"


@cures("torch-full-state-dict", "floats", ranks="two")
def loading_floats_onto_the_meta_device():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    model, how = shard(quantize(mlp(256, 64).to("meta"))), StateDictOptions(True, broadcast_from_rank0=True)
    set_model_state_dict(model, mlp(256, 64).state_dict(), options=how)
    assert is_fp8(model[0].weight.to_local()), "floats"
    assert error(model(X), quantize(mlp(256, 64))(X)) < 1e-5


@cures("torch-map-location")
def placing_by_a_function():
    weight = quantize(mlp(256, 64))[0].weight
    torch.save(weight, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), lambda storage, _: storage, weights_only=False), weight)


@cures("transformers-resize", "float")
def resizing():
    model = fp8bridge.prepare(llama(tie_word_embeddings=False), mode="inference", include="lm_head")
    want = model(tokens(2, 9)).logits
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.resize_token_embeddings(136, mean_resizing=False)
    assert is_fp8(model.lm_head.weight), "float"
    assert error(model(tokens(2, 9)).logits[..., :128], want) < 1e-5


@cures("torch-clip-meshes", "mesh", ranks="two")
def clipping_over_two_meshes():
    from torch.distributed.tensor import Shard, distribute_tensor

    grads, parameters = [data(4, 4), data(6, seed=1)], []
    for grad, over in zip(grads, (mesh(), mesh(other=1, ep=2)), strict=True):
        parameters.append(torch.nn.Parameter(distribute_tensor(grad, over, [Shard(0)] * over.ndim)))
        parameters[-1].grad = parameters[-1].detach().clone()
    joined = torch.cat([each.flatten() for each in grads])
    for order in (1.0, float("inf")):
        assert error(torch.nn.utils.clip_grad_norm_(parameters, 1e9, order, foreach=True), joined.norm(order)) < 1e-6
    want = joined.norm()
    assert error(torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True), want) < 1e-6
    assert all(error(p.grad.full_tensor(), grad / want) < 1e-5 for p, grad in zip(parameters, grads, strict=True))
