"""An export of each family in transformers, read by transformers alone: as on a CPU, and as on a GPU."""

import collections
import shutil
import warnings
from unittest import mock

import families
import pytest
import torch
from expert_checks import twin_of
from support import FP8_OUTPUT, error, tokens

import fp8bridge
from fp8bridge import Fp8Warning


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


def outcome(task, name, recipe, format, folder):
    if (floats := families.build(task, name)) is None:
        return "not built"
    model = fp8bridge.prepare(families.build(task, name), mode="inference", recipe=recipe)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", Fp8Warning)
        try:
            fp8bridge.export(model, folder, format)
        except fp8bridge.Error as refusal:
            return "no FP8 left" if "this has none" in str(refusal) else "refused"
    said = [
        str(each.message) for each in seen if each.category is Fp8Warning and "no tokenizer" not in str(each.message)
    ]
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    # transformers runs Llama 4's experts as linear layers, which round their inputs as the export has warned.
    limit = FP8_OUTPUT if name.startswith("llama4") and any("'rowwise'" in each for each in said) else 1e-4
    twin = twin_of(model, floats)
    try:
        want = first_call(twin)
    except Exception:  # a few cannot generate at this size, in float either
        want = None
    if want is not None and not error(first_call(loaded), want) < limit:
        return "wrong"
    if any(info.values()) or not error(families.logits(loaded), families.logits(twin)) < limit:
        return "wrong"
    if format == "fp8" and any(keys := loaded_as_on_a_gpu(type(model), folder)[1].values()):
        print(name, [sorted(each)[:3] for each in keys])
        return "wrong"
    return "warned" if said else "right"


@pytest.mark.sweep
@pytest.mark.expects_warning("of the weights are in FP8")
@pytest.mark.parametrize(("recipe", "format"), [("weight_only", "compressed-tensors"), ("blockwise", "fp8")])
def test_no_family_fails_silently(tmp_path, recipe, format):
    fp8bridge.patches.disable(["transformers-fp8-files"])  # transformers alone must read them
    outcomes = collections.defaultdict(list)
    tasks = {name: task for task in reversed(families.TASKS) for name in families.names(task)}
    for name, task in tasks.items():
        outcomes[outcome(task, name, recipe, format, tmp_path / name)].append(name)
        shutil.rmtree(tmp_path / name, ignore_errors=True)
    print({each: len(names) for each, names in outcomes.items()}, outcomes["no FP8 left"])
    assert outcomes["wrong"] == [] and len(outcomes["right"]) > 120 and len(outcomes["refused"]) < 5
    assert len(outcomes["no FP8 left"]) < 20
