"""Switching the patches on and off."""

import sys
import types

import fresh_python
import pytest
import torch
from scripts import quantize
from support import mlp

import fp8bridge
from fp8bridge import patches
from fp8bridge.patches import ledger

SCRIPT = """
import torch
{before}
from torchao.quantization import quantize_
import torchao.quantization as q
{after}
model = torch.nn.Sequential(torch.nn.Linear(32, 32))
quantize_(model, (getattr(q, "Float8WeightOnlyConfig", None) or q.float8_weight_only)())
assert torch.equal(model[0].weight.abs(), model[0].weight.dequantize().abs())
"""
AUTO = "import fp8bridge.auto"


@pytest.fixture(autouse=True)
def without_models_of_other_tests():
    patches._needs.clear()


@pytest.mark.parametrize("order", [{"before": AUTO, "after": ""}, {"before": "", "after": AUTO}], ids=["first", "last"])
def test_one_line_before_or_after_the_imports(order):
    result = fresh_python.run(SCRIPT.format(**order))
    assert result.returncode == 0 and "stays off" not in result.stderr, result.stderr


def test_the_probes_do_not_depend_on_torchs_default_dtype():
    probes = [patches.REGISTRY[name].has_defect for name in patches.REGISTRY if name.startswith("torch")]
    want = [probe() for probe in probes if probe]
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert [probe() for probe in probes if probe] == want
    finally:
        torch.set_default_dtype(torch.float32)


def test_it_imports_no_quantizer():
    heavy = ("torchao", "accelerate", "peft", "triton", "rich", "torch._dynamo")
    script = f"import sys, torch; old = set(sys.modules); {AUTO}; print(*(set(sys.modules) - old) & set({heavy}))"
    assert fresh_python.run(script).stdout == "\n"


def test_the_environment_disables_patches_and_a_typo_is_named():
    result = fresh_python.run(
        SCRIPT.format(before=AUTO, after=""), FP8BRIDGE_DISABLE="torchao-tensor-ops, torchao-typo"
    )
    assert "unimplemented operator" in result.stderr and "no patch 'torchao-typo'" in result.stderr


def test_unpatch_restores_every_object():
    def objects():
        modules = [module for name, module in sys.modules.items() if name.startswith(("torchao", "peft.tuners.lora"))]
        modules += [torch.distributed.utils]
        classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
        return {
            (id(o), name): value
            for o in modules + classes
            for name, value in vars(o).items()
            if name != "__warningregistry__"
        }

    fp8bridge.patch()  # lets it import whatever it needs
    fp8bridge.unpatch()
    before = objects()
    for _ in range(2):
        fp8bridge.patch()
    assert any(before.get(key) is not value for key, value in objects().items())
    fp8bridge.unpatch()
    after = objects()
    assert after.keys() == before.keys() and all(after[key] is value for key, value in before.items())
    with pytest.raises(NotImplementedError, match="unimplemented operator"):
        quantize(mlp(32, 32))[0].weight.abs()


def test_unpatch_also_calls_off_patches_that_wait_for_their_import():
    result = fresh_python.run(SCRIPT.format(before=f"{AUTO}; fp8bridge.unpatch()", after=""))
    assert "unimplemented operator" in result.stderr


def test_a_patch_that_does_not_fit_warns_and_stays_off(monkeypatch):
    from torchao.float8 import float8_ops

    fp8bridge.unpatch()
    monkeypatch.delattr(float8_ops, "addmm_float8_unwrapped")
    with pytest.warns(UserWarning, match="torchao-token-count does not fit the installed torchao"):
        fp8bridge.patch()
    assert not ledger.is_on(patches.REGISTRY["torchao-token-count"])
    assert ledger.is_on(patches.REGISTRY["torchao-tensor-ops"])
    fp8bridge.unpatch()


def test_a_patch_whose_target_has_gone_is_reported_as_off(monkeypatch):
    from torchao.float8 import fsdp_utils

    fp8bridge.unpatch()
    monkeypatch.delattr(fsdp_utils.WeightWithDynamicFloat8CastTensor, "fsdp_post_all_gather")
    with pytest.warns(UserWarning, match="torchao-all-gather does not fit"):
        fp8bridge.patch()
    state, cause = patches.state_of(patches.REGISTRY["torchao-all-gather"])
    assert state == "cannot apply" and "fsdp_post_all_gather" in cause
    fp8bridge.unpatch()


def test_no_edit_is_made_unless_all_have_their_targets():
    owner = types.SimpleNamespace(first=1)
    patch = ledger.Patch("test", "torch", [], lambda: [ledger.Edit(owner, name, 0) for name in ("first", "second")])
    with pytest.raises(AttributeError, match="no longer has second"):
        ledger.apply(patch)
    assert vars(owner) == {"first": 1} and not ledger.is_on(patch)


def test_undoing_a_patch_keeps_what_another_library_wrapped_around_it():
    owner = types.SimpleNamespace(first=1, second=2)
    edits = [ledger.Edit(owner, "first", "ours"), ledger.Edit(owner, "second", "ours")]
    ledger.apply(patch := ledger.Patch("test", "torch", [], lambda: edits))
    owner.second = "theirs"
    ledger.undo(patch)
    assert vars(owner) == {"first": 1, "second": "theirs"}


def test_one_op_that_upstream_adds_does_not_switch_off_the_table():
    add = """
for cls in fp8bridge.adapters.torchao.weights.classes():
    cls.implements(torch.ops.aten.new_zeros.default)(lambda func, types, args, kwargs: torch.zeros(args[1]))
"""
    result = fresh_python.run(SCRIPT.format(before="import fp8bridge.adapters.torchao.weights", after=add + AUTO))
    assert result.returncode == 0, result.stderr
