"""A model that transformers has sharded: version 4 does it with hooks, and 5 by replacing each forward."""

import pytest
import torch
import torch.distributed as dist
from ranks import mesh
from scripts import needs_cpu_fsdp
from sharded_checks import assert_llama_matches
from support import STORED, TRAINED, data, error, label, llama, loaded_with_tp

import fp8bridge

pytest.importorskip("transformers", "4.57")
pytestmark = needs_cpu_fsdp
NATIVE = [*TRAINED[:3], *STORED[:4]]


def untied():
    return llama(tie_word_embeddings=False)


def adopted(options, sizes, folder):
    over = mesh(**sizes)
    model = loaded_with_tp(untied(), over, folder)
    if "dp_shard" not in sizes:
        fp8bridge.prepare(model, **options)
        whole, x = fp8bridge.prepare(untied(), **options).model.layers[0].mlp, data(2, 5, 160)
        x[..., 80:] *= 9  # so that a scale from one shard alone shows
        for grad in (True, False):
            with torch.set_grad_enabled(grad):
                got = model.model.layers[0].mlp.down_proj(x.chunk(2, -1)[dist.get_rank()])
                assert error(got, whole.down_proj(x)) < 1e-5
    fp8bridge.prepare(model, mesh=over, **options)
    # transformers 5's own FSDP leaves parameters on two meshes, which clip_grad_norm_ refuses even in float.
    assert_llama_matches(model, options, sizes, untied, clips=not hasattr(model, "_mesh_manager") or len(sizes) == 1)
    assert len(fp8bridge.report(model).layers) == 14


@pytest.mark.parametrize("options", NATIVE, ids=label)
@pytest.mark.expects_warning("cut its blocks")
def test_adopting_tensor_parallelism(two, options, tmp_path):
    two.run(adopted, options, {"tp": 2}, tmp_path)


@pytest.mark.parametrize("options", [TRAINED[2], STORED[0], STORED[1]], ids=label)
@pytest.mark.expects_warning("cut its blocks")
def test_adding_fsdp_to_it(four, options, tmp_path):
    four.run(adopted, options, {"dp_shard": 2, "tp": 2}, tmp_path)
