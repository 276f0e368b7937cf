"""A tuning of an FP8 model survives each way back into FP8, with the same codes on any mesh."""

import copy
import functools
import warnings

import pytest
import torch
import tuning
from expert_checks import moe
from ranks import mesh, values
from support import STORED, label, shallow_llama, tokens

import fp8bridge
from fp8bridge import Fp8Warning
from fp8bridge.tensor.wrappers import is_fp8

pytestmark = pytest.mark.expects_warning(
    "The same recipe runs on fp8bridge's", "will be float", "has no tokenizer", "vLLM cannot load"
)

IDS, OTHER_IDS = tokens(4, 24), tokens(4, 24, seed=1)
MODELOPT = [{"backend": "modelopt", "mode": "inference", "recipe": each} for each in ("weight_only", "tensorwise")]
FULL, LORA = {"light": (2, 2e-5), "heavy": (8, 3e-4)}, {"light": (8, 6e-4), "heavy": (12, 4e-3)}


def dense():
    return shallow_llama(hidden_size=128, intermediate_size=256, initializer_range=0.05).eval()


def experts():
    return moe(hidden_size=128, moe_intermediate_size=128, head_dim=32, initializer_range=0.05).eval()


@functools.cache
def base_of(build, backend, recipe):
    return tuning.twin_for_tuning(fp8bridge.prepare(build(), backend, mode="inference", recipe=recipe), build())


def tuned_in_full(build, options, size):
    base = base_of(build, options["backend"], options["recipe"])
    return base, tuning.train(copy.deepcopy(base), IDS, *FULL[size])


def assert_is_kept(result, base, tuned, size, what):
    assert any(map(is_fp8, result.parameters()))
    share, kl = tuning.outcome(result, base, tuned, IDS, OTHER_IDS)
    assert 0.9 < share < 1.1 and (size == "heavy" or kl < 0.006), (what, share, kl)


@pytest.mark.parametrize("size", FULL)
@pytest.mark.parametrize("build", [dense, experts])
@pytest.mark.parametrize("options", [*STORED, *MODELOPT], ids=label)
@pytest.mark.pairwise(quick=2)
def test_full_tuning_by_every_way(tmp_path, options, build, size):
    base, tuned = tuned_in_full(build, options, size)
    for way in tuning.WAYS:
        if not (way is tuning.by_second_prepare and options in MODELOPT):  # it stores only what it has trained
            assert_is_kept(way(tuned, tmp_path / way.__name__, options), base, tuned, size, way.__name__)


@pytest.mark.parametrize("size", LORA)
@pytest.mark.parametrize("build", [dense, experts])
@pytest.mark.parametrize("options", [*STORED, *MODELOPT], ids=label)
@pytest.mark.pairwise(quick=4)
def test_lora_by_a_merge_and_by_prepare(options, build, size):
    base = base_of(build, options["backend"], options["recipe"])
    adapted = tuning.train(tuning.with_lora(copy.deepcopy(base)), IDS, *LORA[size])
    model = tuning.with_lora(fp8bridge.prepare(build(), **options))
    model.load_state_dict({key: each for key, each in adapted.state_dict().items() if "lora_" in key}, strict=False)
    tuned = adapted.merge_and_unload()
    with warnings.catch_warnings():
        warnings.simplefilter("error", Fp8Warning)
        assert_is_kept(model.merge_and_unload(), base, tuned, size, "merge")
    assert_is_kept(tuning.by_prepare(tuned, None, options), base, tuned, size, "prepare")


@pytest.mark.parametrize("options", [*STORED[:4], STORED[8]], ids=label)
@pytest.mark.pairwise(quick=1)
def test_untuned_values_come_back_by_every_way(tmp_path, options):
    base = base_of(dense, options["backend"], options["recipe"])
    for way in tuning.WAYS:
        result = way(base, tmp_path / way.__name__, options)
        assert any(map(is_fp8, result.parameters()))
        pairs = zip(result.parameters(), base.parameters(), strict=True)
        assert all(torch.allclose(values(got), want, rtol=1e-6, atol=0) for got, want in pairs), way.__name__


@pytest.mark.parametrize(("recipe", "format"), [("weight_only", "compressed-tensors"), ("blockwise", "fp8")])
def test_a_merged_model_exports_in_its_files_format(tmp_path, recipe, format):
    fp8bridge.export(fp8bridge.prepare(dense(), mode="inference", recipe=recipe), tmp_path / "base", format)
    read = functools.partial(type(dense()).from_pretrained, quantization_config=fp8bridge.Fp8Config())
    merged = tuning.train(tuning.with_lora(read(tmp_path / "base")), IDS, *LORA["light"]).merge_and_unload()
    with warnings.catch_warnings():
        warnings.simplefilter("error", Fp8Warning)
        warnings.filterwarnings("ignore", ".*has no tokenizer", Fp8Warning)
        fp8bridge.export(merged, tmp_path / "tuned", format)
    assert_same_values(read(tmp_path / "tuned"), merged)
    configs = [type(merged.config).from_pretrained(tmp_path / each).quantization_config for each in ("base", "tuned")]
    assert configs[0] == configs[1]


def assert_same_values(got, want):
    pairs = zip(got.named_parameters(), want.parameters(), strict=True)
    assert [name for (name, a), b in pairs if not torch.equal(values(a), values(b))] == []


def with_a_small_adapter(model):
    model = tuning.with_lora(model)
    for name, each in model.named_parameters():
        if "lora_B" in name:
            each.data.normal_(std=2e-3)
    return model


def same_codes_as_one_process(build, options, sizes, folder):
    over, folder = mesh(**sizes), folder / str(torch.distributed.get_rank())
    _, tuned = tuned_in_full(build, options, "light")
    want = tuning.by_prepare(tuned, None, options)
    assert_same_values(tuning.by_prepare(tuned, None, options | {"mesh": over}), want)
    trained = (fp8bridge.prepare(copy.deepcopy(tuned), mesh=each) for each in (over, None))
    assert_same_values(*(fp8bridge.prepare(each, **options) for each in trained))
    tuned.save_pretrained(folder.parent / "floats")
    torch.distributed.barrier()
    fp8bridge.load(loaded := fp8bridge.prepare(build(), mesh=over, **options), folder.parent / "floats")
    assert_same_values(loaded, want)

    recipe = options["recipe"].replace("weight_only", "rowwise")
    exports = (
        fp8bridge.export_tensors(fp8bridge.prepare(copy.deepcopy(tuned), mesh=m, recipe=recipe)) for m in (over, None)
    )
    assert all(a.float().equal(b.float()) for (_, a), (_, b) in zip(*exports, strict=True))

    if "tp" not in sizes or build is dense:
        merged = (fp8bridge.prepare(with_a_small_adapter(build()), mesh=m, **options) for m in (over, None))
        assert_same_values(*(each.merge_and_unload() for each in merged))


@pytest.mark.parametrize(
    ("ranks", "sizes"),
    [("two", {"dp_shard": 2}), ("three", {"dp_shard": 3}), ("two", {"tp": 2})],
)
@pytest.mark.parametrize("build", [dense, experts])
@pytest.mark.parametrize("options", STORED, ids=label)
@pytest.mark.expects_warning("cut its blocks", "expands MXFP8")
@pytest.mark.pairwise(quick=1)
@pytest.mark.expects_warning("SGLang cannot load MXFP8 experts")
def test_the_codes_do_not_depend_on_the_mesh(request, tmp_path, options, build, ranks, sizes):
    request.getfixturevalue(ranks).run(same_codes_as_one_process, build, options, sizes, tmp_path)
