"""A STAND-IN for Transformer Engine's compiled extension, so that its real Python code runs on a CPU.

Its kernels are those of te_kernels.py, and prove nothing about the CUDA ones.
Where the compiled package is installed, `install` only counts the calls to that.
"""

import collections
import contextlib
import enum
import functools
import hashlib
import importlib.machinery
import importlib.util
import marshal
import os
import re
import sys
import types
from pathlib import Path

import te_kernels
import torch

from stacks import TE_FOLDER

EXTENSION = "transformer_engine_torch"
CALLS = collections.Counter()
IS_COMPILED = torch.cuda.is_available() and importlib.util.find_spec("transformer_engine") is not None
IS_PRESENT = IS_COMPILED or TE_FOLDER.is_dir()


@functools.cache
def install():
    if IS_COMPILED:
        importlib.import_module("transformer_engine.pytorch")
    else:
        sys.path.append(str(TE_FOLDER))
        # Its own switches: load no CUDA library, and update delayed scales in torch.
        os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_UNFUSED_FP8_UPDATE="1", NVTE_TORCH_COMPILE="0")
        os.environ.update(NVTE_FUSED_ATTN="0", NVTE_FLASH_ATTN="0", NVTE_MASKED_SOFTMAX_FUSION="0")
        sys.modules[EXTENSION] = _extension()
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _SourceFinder)  # after import hooks
    for name in ("quantize", "generic_gemm"):
        setattr(sys.modules[EXTENSION], name, _counted(name, getattr(sys.modules[EXTENSION], name)))


def _counted(name, kernel):
    def run(*args, **kwargs):
        wrapped = [
            type(each).__name__ for each in args if hasattr(each, "device_mesh") or hasattr(each, "trigger_wait")
        ]
        assert not wrapped, f"{wrapped[0]} reached a kernel that reads by address"
        CALLS[name] += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return kernel(*args, **kwargs)

    return run


class _Unwritten(type):
    """Any other name of the extension. It can be mentioned, but not called."""

    def __getattr__(cls, name):
        return _unwritten(cls, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"the stand-in has no {cls.__name__}")

    def __int__(cls):
        return 0


def _unwritten(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    setattr(owner, name, _Unwritten(name, (), {}))
    return getattr(owner, name)


def _hollow_module(name):
    module = types.ModuleType(name)
    module.__getattr__ = functools.partial(_unwritten, module)
    return module


def _extension():
    def source(name):
        return Path(TE_FOLDER, "transformer_engine", "pytorch", name).read_text(encoding="utf-8")

    def enumerate_as(name, members):
        setattr(module, name, enum.IntEnum(name, members, module=EXTENSION, start=0))

    module, constants = _hollow_module(EXTENSION), source("constants.py")
    # Newer versions check the extension's dtypes against a list of their own.
    enumerate_as(
        "DType",
        {name: n for name, (n, _) in te_kernels.DTYPES.items() if name in constants or "class DType" not in constants},
    )
    enumerate_as("FP8FwdTensors", [f"GEMM{n}_{part}" for n in "123" for part in ("INPUT", "WEIGHT", "OUTPUT")])
    enumerate_as("FP8BwdTensors", [f"GRAD_{part}{n}" for n in "123" for part in ("OUTPUT", "INPUT")])
    backends = re.findall(r"NVTE_Fused_Attn_Backend\.(\w+)", source("cpp_extensions/fused_attn.py"))
    enumerate_as("NVTE_Fused_Attn_Backend", [name for name in dict.fromkeys(backends) if name.startswith("NVTE")])
    vars(module).update(te_kernels.by_name(), get_cudnn_version=lambda: 91500, get_cublasLt_version=lambda: 130100)
    module.get_num_cublas_streams = lambda: 1
    return module


def _nothing(*args, **kwargs):
    return contextlib.nullcontext()


class _Hopper:
    """What Transformer Engine's source gets for `torch.cuda`. torch itself is left alone."""

    device = synchronize = _lazy_init = staticmethod(_nothing)
    nvtx = types.SimpleNamespace(range=_nothing, range_push=_nothing, range_pop=_nothing)
    default_generators = (torch.default_generator,)

    def __getattr__(self, name):
        card = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132)
        answers = {"is_available": True, "current_device": 0, "is_current_stream_capturing": False}
        answers |= {
            "get_device_capability": (9, 0),
            "get_device_properties": card,
            "get_rng_state": torch.get_rng_state(),
        }
        return (lambda *args: answers[name]) if name in answers else getattr(torch.cuda, name)


_DEVICE_CHECKS = {
    r"from torch\.cuda import _lazy_call, _lazy_init": "_lazy_call = lambda call: call(); _lazy_init = dict",
    r"device=torch\.cuda\.current_device\(\)": 'device="cpu"',
    r"float\(torch\.version\.cuda\)": "13.0",
    r"(?<!from )(?<!import )\btorch\.cuda\.": "_cuda.",
    r"torch\.is_autocast_enabled\(\)": 'torch.is_autocast_enabled("cpu")',
    r"\.is_cuda\b": ".is_cpu",
    r"\.cuda\(\)": ".cpu()",
    '"cuda"': '"cpu"',
}


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Points the source's device checks at the CPU."""

    def exec_module(self, module):
        module._cuda = _Hopper()
        super().exec_module(module)

    def get_code(self, name):
        """Keeps the bytecode for the next rank, apart from that of the unchanged source."""
        source = self.get_source(name)
        digest = hashlib.sha256(source.encode() + Path(__file__).read_bytes()).hexdigest()[:16]
        cached = Path(importlib.util.cache_from_source(self.path, optimization=digest))
        if cached.exists():
            return marshal.loads(cached.read_bytes())
        if name == "transformer_engine.common":
            source += "\ndef load_framework_extension(framework): pass\n"
        else:
            for pattern, replacement in _DEVICE_CHECKS.items():
                source = re.sub(pattern, replacement, source)
        code = self.source_to_code(source, self.path)
        self.set_data(str(cached), marshal.dumps(code))
        return code


class _SourceFinder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        parts = name.split(".")
        if parts[0] != "transformer_engine":
            return None
        if {"triton", "onnx_extensions"} & set(parts):  # kernels and exports that a Linear never uses
            return importlib.machinery.ModuleSpec(name, cls, is_package=True)
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and str(spec.origin).endswith(".py"):
            spec.loader = _SourceLoader(name, spec.origin)
        return spec

    @staticmethod
    def create_module(spec):
        return _hollow_module(spec.name)

    @staticmethod
    def exec_module(module):
        pass
