"""An export of each family in transformers, read by transformers alone: as on a CPU, and as on a GPU."""

import collections
import copy
import csv
import itertools
import shutil
import warnings
from pathlib import Path
from unittest import mock

import families
import pytest
import torch
from expert_checks import twin_of
from generated_docs import DOCS
from support import FP8_OUTPUT, data, error, tokens

import fp8bridge
from fp8bridge import Fp8Warning
from fp8bridge.functional import grouped, training
from fp8bridge.layers import shared_casts

RECIPES = {"compressed-tensors": "weight_only", "fp8": "blockwise"}
# For each format: "whole", "warned" of layers in float, or "refused". "unbuilt" ones do not shrink, or do not then run.
LISTED = Path(__file__).with_name("families.csv").read_text(encoding="utf-8").splitlines()
EXPECTED = {row["family"]: row for row in csv.DictReader(LISTED)}
BUILT = [name for name, row in EXPECTED.items() if row["fp8"] != "unbuilt"]


def loaded_as_on_a_gpu(cls, folder):
    """Past its check of the device, the reader of "fp8" builds its own layers, and fills them with the codes."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return cls.from_pretrained(folder, output_loading_info=True)


@torch.no_grad()
def first_call(model):
    """Anything but the whole model's forward."""
    torch.manual_seed(0)
    if model.config.is_encoder_decoder:
        return model.get_encoder()(tokens(1, 8))[0]
    if model.can_generate():
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "use_cache": False}
        return model.generate(tokens(1, 8), max_new_tokens=1, **options).logits[0]
    return families.logits(model, model.forward)


@pytest.fixture
def transformers_alone():
    fp8bridge.patches.disable(["transformers-fp8-files"])


def assert_read_right(model, floats, folder, format, said):
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    # transformers runs Llama 4's experts as linear layers, which round their inputs as the export has warned.
    rounds_inputs = model.config.model_type.startswith("llama4") and any("'rowwise'" in each for each in said)
    limit, twin = FP8_OUTPUT if rounds_inputs else 1e-4, twin_of(model, floats)
    assert error(first_call(loaded), first_call(twin)) < limit
    assert error(families.logits(loaded), families.logits(twin)) < limit
    assert not any(info.values())
    if format == "fp8":
        assert not any(loaded_as_on_a_gpu(type(model), folder)[1].values())


@pytest.mark.sweep
@pytest.mark.expects_warning("of the weights are in FP8")
@pytest.mark.parametrize("name", BUILT)
def test_a_family_is_exported_as_listed_and_read_right(tmp_path, transformers_alone, name):
    floats = families.build(name)
    assert 1e-10 < families.logits(floats).abs().max() < 1e10
    for format, recipe in RECIPES.items():
        model, folder = fp8bridge.prepare(copy.deepcopy(floats), mode="inference", recipe=recipe), tmp_path / format
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", Fp8Warning)
            if EXPECTED[name][format] == "refused":
                with pytest.raises(fp8bridge.Error, match="this has none"):
                    fp8bridge.export(model, folder, format)
                continue
            fp8bridge.export(model, folder, format)
        said = [str(each.message) for each in seen if each.category is Fp8Warning]
        said = [each for each in said if "no tokenizer" not in each]
        assert ("warned" if said else "whole") == EXPECTED[name][format], said
        assert_read_right(model, floats, folder, format, said)
        shutil.rmtree(folder)


def trained_once(model):
    """Returns the logits and the gradients of one step, and the memory of each weight that an FP8 product took."""
    model.zero_grad()
    with (
        mock.patch.object(training, "linear", wraps=training.linear) as linear,
        mock.patch.object(grouped._Training, "apply", wraps=grouped._Training.apply) as experts,
    ):
        logits = families.logits.__wrapped__(model)
        logits.backward(data(*logits.shape))
    weights = {call.args[1].untyped_storage().data_ptr() for call in linear.call_args_list + experts.call_args_list}
    return [logits, *(each.grad for each in model.parameters() if each.grad is not None)], weights


@pytest.mark.sweep
@pytest.mark.expects_warning("of the weights are in FP8", "runs in float")
@pytest.mark.parametrize("name", [name for name in BUILT if EXPECTED[name]["compressed-tensors"] != "refused"])
def test_a_family_trains_the_same_without_shared_casts_and_as_its_report_says(name, nothing_compiled):
    model = fp8bridge.prepare(families.build(name))
    model.config.use_cache = False  # RWKV writes to its state in place
    shared, weights = trained_once(model)
    with mock.patch.object(shared_casts, "_is_safe", return_value=False):
        assert all(itertools.starmap(torch.equal, zip(shared, trained_once(model)[0], strict=True)))
    report = fp8bridge.report(model)
    own = {name: model.get_submodule(name).parameters(recurse=False) for name in report.converted}
    reported = {each.untyped_storage().data_ptr() for parameters in own.values() for each in parameters}
    ran = {name for name, each in model.named_parameters() if each.untyped_storage().data_ptr() in weights}
    assert not report.planned and weights <= reported
    assert len({name.rpartition(".")[0] for name in ran}) == len(report.converted)


@pytest.mark.sweep
def test_the_list_has_every_family_of_transformers():
    assert sorted(EXPECTED) == sorted(families.auto_classes())


def test_the_manual_counts_what_the_list_holds():
    page = (DOCS / "exports.md").read_text(encoding="utf-8")
    assert f"the {len(BUILT)} of {len(EXPECTED)} architectures" in page
    for format in RECIPES:
        counts = collections.Counter(row[format] for row in EXPECTED.values())
        assert f"| `{format}` | {counts['whole']} | {counts['warned']} | {counts['refused']} |" in page
