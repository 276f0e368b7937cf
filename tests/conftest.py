import gc
import inspect
import json
import os
from importlib.metadata import version
from importlib.util import find_spec

import cores
import pairwise
import pytest
import rehearsal
import results
import te_stand_in
import torch
from packaging.version import Version
from ranks import Ranks, collect_less, preload, share_a_card, skip_timing_of_guards
from support import SMOLLM, STARTUP, llama, python_path

import stacks
from fp8bridge.kernels import plans, proofs

pytest.register_assert_rewrite("aliasing", "op_checks", "kernel_checks", "gradient_checks")
# `pytest -m gpu` also runs in a checkout that was never built, with nothing but torch, triton and pytest.
collect_ignore = [] if find_spec("torchao") else ["upstream"]
# The simulated device is built against the pinned torch, and cannot stand beside a real one.
IS_PINNED = Version(torch.__version__).base_version == stacks.STACKS["pinned"][0]
HAS_SECOND_DEVICE = IS_PINNED and not (torch.cuda.is_available() or rehearsal.IS_ON)
ON_SECOND_DEVICE = [
    pytest.param(
        "sim",
        marks=[
            pytest.mark.second_device,
            pytest.mark.pairwise(quick=0),
            pytest.mark.expects_warning("FP8 will be slower", "The same recipe runs on"),
        ],
    )
] * HAS_SECOND_DEVICE


def pytest_addoption(parser):
    parser.addoption("--stack", choices=stacks.STACKS, help="fail unless this stack is installed and a test passes")
    parser.addoption("--results", help="a file that each test's outcome is appended to")
    parser.addoption("--exhaustive", action="store_true", help="run whole cross-products, not only every pair")
    parser.addoption("--update-docs", action="store_true", help="rewrite the generated parts of the docs")


class _Results:
    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            error = (crash.message if crash else report.longreprtext) if report.failed else None
            results.append(self.path, test=report.nodeid, outcome=report.outcome, error=error)


def pytest_configure(config):
    collect_less()
    os.environ["PYTHONPATH"] = python_path(STARTUP)
    if hasattr(config, "workerinput") or os.environ.get("ONE_CORE_EACH"):
        cores.keep_to_a_free_one()
    if not hasattr(config, "workerinput"):  # xdist's workers report to this process
        config.pluginmanager.register(_Results(config.getoption("--results")))


def pytest_sessionstart(session):
    if name := session.config.getoption("--stack"):
        for package, wanted in (requirement.split("==") for requirement in stacks.requirements(name)):
            if Version(version(package)).base_version != wanted:
                raise pytest.UsageError(f"Stack {name} needs {package} {wanted}, not {version(package)}.")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--stack") and not reporter.stats.get("passed"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.NO_TESTS_COLLECTED


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    pairwise.mark(items)
    in_ci = [item for item in items if not item.get_closest_marker("exhaustive")]
    config.covered = {cell for item in in_ci if not item.get_closest_marker("gpu") for cell in pairwise.claims(item)}
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = in_ci
    for item in items:
        if item.path.parent.name == "upstream":
            item.add_marker("upstream")
        for pattern in [each for mark in item.iter_markers("expects_warning") for each in mark.args]:
            item.add_marker(pytest.mark.filterwarnings(f"ignore:.*{pattern}:fp8bridge.Fp8Warning"))
    if not torch.cuda.is_available():
        for item in items:
            is_simulated = item.get_closest_marker("second_device") or (
                rehearsal.IS_ON and item.path.parent.name == "gpu"
            )
            if item.get_closest_marker("gpu") and not is_simulated:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish(session):
    collect_less()
    skip_timing_of_guards()
    preload(*["with_modelopt"] * any(item.path.name.startswith("test_modelopt") for item in session.items))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), *ON_SECOND_DEVICE])
def device(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a test whose `device` is the simulated one in a rank that has it."""
    if pyfuncitem.funcargs.get("device") != "sim":
        return None
    arguments = [pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters]
    pyfuncitem._request.getfixturevalue("sim_one").run(pyfuncitem.obj, *arguments)
    return True


@pytest.fixture(autouse=True, scope="module")
def without_walking_what_is_left():
    """Accelerate and the compiler call `gc.collect`, which would walk all that earlier files have imported."""
    yield
    gc.collect()
    collect_less()


@pytest.fixture(autouse=True)
def fresh_kernel_choices():
    """Some tests let the CPU pass for a GPU."""
    plans.KNOWN.clear()


@pytest.fixture(autouse=True)
def threads_for_kernels(request):
    """The Makefile gives each process one thread, under which the kernels would never split their work."""
    before = torch.get_num_threads()
    if request.path.parent.name == "kernel":
        torch.set_num_threads(max(before, 2))
    yield
    torch.set_num_threads(before)


@pytest.fixture
def with_self_tests(monkeypatch):
    """Any device's kernels must pass their self-tests, from the start."""
    monkeypatch.setattr(proofs, "is_required", lambda device: True)
    monkeypatch.setattr(proofs, "VERDICTS", {})


@pytest.fixture(autouse=True)
def skip_absent_backend(request):
    if "gpu" in request.keywords and "torchao" in request.node.name:
        pytest.importorskip("torchao")


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    yield (ranks := Ranks(2, tmp_path_factory.mktemp("ranks")))
    ranks.stop()


@pytest.fixture(scope="session")
def four(tmp_path_factory):
    yield (ranks := Ranks(4, tmp_path_factory.mktemp("ranks")))
    ranks.stop()


@pytest.fixture(scope="session")
def three(tmp_path_factory):
    yield (ranks := Ranks(3, tmp_path_factory.mktemp("ranks")))
    ranks.stop()


def _te_ranks(device, tmp_path_factory, size):
    """Ranks of their own, because other packages change their ways once Transformer Engine can be imported."""
    yield (ranks := Ranks(size, tmp_path_factory.mktemp("ranks"), device, setup=te_stand_in.install))
    ranks.stop()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def te_device(request):
    if not te_stand_in.IS_PRESENT or (request.param == "cuda") != te_stand_in.IS_COMPILED:
        pytest.skip(f"no {'compiled ' * (request.param == 'cuda')}Transformer Engine")
    return request.param


@pytest.fixture(scope="session")
def te_one(te_device, tmp_path_factory):
    yield from _te_ranks(te_device, tmp_path_factory, 1)


@pytest.fixture(scope="session")
def te_two(te_device, tmp_path_factory):
    yield from _te_ranks(te_device, tmp_path_factory, 2)


@pytest.fixture(scope="session")
def te_three(te_device, tmp_path_factory):
    yield from _te_ranks(te_device, tmp_path_factory, 3)


@pytest.fixture(scope="session")
def te_four(te_device, tmp_path_factory):
    yield from _te_ranks(te_device, tmp_path_factory, 4)


@pytest.fixture(scope="session", params=[*["nccl", "gloo"][rehearsal.IS_ON :], *ON_SECOND_DEVICE])
def one_card(request, tmp_path_factory):
    """NCCL allows one rank on a card, and like a user's group takes no CPU tensor. gloo allows two."""
    if request.param == "sim":
        yield request.getfixturevalue("sim_two")
        return
    size, setup = (1, None) if request.param == "nccl" else (2, share_a_card)
    yield (ranks := Ranks(size, tmp_path_factory.mktemp("ranks"), rehearsal.GPU, request.param, setup))
    ranks.stop()


def _sim_ranks(size, tmp_path_factory):
    if not HAS_SECOND_DEVICE:
        pytest.skip("the simulated device needs the pinned torch, and no GPU")
    yield (ranks := Ranks(size, tmp_path_factory.mktemp("ranks"), "sim", "simccl"))
    ranks.stop()


@pytest.fixture(scope="session")
def sim_one(tmp_path_factory):
    yield from _sim_ranks(1, tmp_path_factory)


@pytest.fixture(scope="session")
def sim_two(tmp_path_factory):
    yield from _sim_ranks(2, tmp_path_factory)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A small Llama with the first of SmolLM's tokens. With all of them, the embedding would be most of the work."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    content = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = {token: index for token, index in content["model"]["vocab"].items() if index < 4096}
    merges = [pair for pair in content["model"]["merges"] if "".join(pair) in vocabulary]
    content["model"] |= {"vocab": vocabulary, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps(content), encoding="utf-8")
    llama(vocab_size=len(vocabulary)).save_pretrained(folder)
    return folder


@pytest.fixture
def nothing_compiled(monkeypatch):
    """Lets the report judge by the calls that it has seen, although an earlier test has compiled a layer."""
    monkeypatch.setattr("fp8bridge.layers.calls._has_compiled", False)
