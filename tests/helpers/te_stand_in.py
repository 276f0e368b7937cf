"""A STAND-IN for Transformer Engine's compiled extension, so that its real Python code runs on a CPU.

It has the kernels that `te.Linear` calls with one scale per tensor, written in torch. It proves nothing about the CUDA
kernels. Where the compiled package is installed, `install` only counts the calls to that.
"""

import collections
import contextlib
import enum
import functools
import importlib.machinery
import importlib.util
import os
import re
import sys
import types
from pathlib import Path

import torch

from stacks import TE_FOLDER

EXTENSION = "transformer_engine_torch"
CALLS = collections.Counter()
IS_COMPILED = torch.cuda.is_available() and importlib.util.find_spec("transformer_engine") is not None
IS_PRESENT = IS_COMPILED or TE_FOLDER.is_dir()

_DTYPES = {
    "kByte": (0, torch.uint8),
    "kInt32": (2, torch.int32),
    "kFloat32": (4, torch.float32),
    "kFloat16": (5, torch.float16),
    "kBFloat16": (6, torch.bfloat16),
    "kFloat8E4M3": (7, torch.float8_e4m3fn),
    "kFloat8E5M2": (8, torch.float8_e5m2),
    "kFloat8E8M0": (9, None),
    "kFloat4E2M1": (10, None),
    "kFloat8UE5M3": (11, None),
}
_TORCH_DTYPE = dict(_DTYPES.values())


@functools.cache
def install():
    if IS_COMPILED:
        importlib.import_module("transformer_engine.pytorch")
    else:
        sys.path.append(str(TE_FOLDER))
        # Its own switches: load no CUDA library, and update delayed scales in torch.
        os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_UNFUSED_FP8_UPDATE="1", NVTE_TORCH_COMPILE="0")
        sys.modules[EXTENSION] = _extension()
        sys.meta_path.insert(0, _SourceFinder)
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
        "DType", {name: n for name, (n, _) in _DTYPES.items() if name in constants or "class DType" not in constants}
    )
    enumerate_as("FP8FwdTensors", [f"GEMM{n}_{part}" for n in "123" for part in ("INPUT", "WEIGHT", "OUTPUT")])
    enumerate_as("FP8BwdTensors", [f"GRAD_{part}{n}" for n in "123" for part in ("OUTPUT", "INPUT")])
    backends = re.findall(r"NVTE_Fused_Attn_Backend\.(\w+)", source("cpp_extensions/fused_attn.py"))
    enumerate_as("NVTE_Fused_Attn_Backend", [name for name in dict.fromkeys(backends) if name.startswith("NVTE")])
    vars(module).update(quantize=_quantize, generic_gemm=_gemm, dequantize=_dequantize, fp8_transpose=_transpose)
    vars(module).update(get_cudnn_version=lambda: 91500, get_cublasLt_version=lambda: 130100)
    module.bgrad_quantize = lambda grad, quantizer: (grad.flatten(0, -2).sum(0), module.quantize(grad, quantizer))
    return module


def _quantize(x, quantizer, *unused):
    classes = importlib.import_module("transformer_engine.pytorch.tensor.float8_tensor")
    dtype, amax = _TORCH_DTYPE[int(quantizer.dtype)], x.abs().max().float()
    largest = torch.finfo(dtype).max
    if isinstance(quantizer, classes.Float8Quantizer):  # delayed: it uses the scale that it is given
        factor = quantizer.scale.clone()
        quantizer.amax.clamp_(min=amax)
    else:
        assert isinstance(quantizer, classes.Float8CurrentScalingQuantizer) and not quantizer.with_amax_reduction
        factor = torch.where(amax > 0, torch.full_like(amax, largest) / amax, 1.0)
    codes = (x.float() * factor).clamp(-largest, largest).to(dtype).view(torch.uint8)
    parts = {
        "data": codes if quantizer.rowwise_usage else None,
        "data_transpose": _transpose(codes) if quantizer.columnwise_usage else None,
        "fp8_scale_inv": factor.reciprocal().reshape(1),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return (getattr(classes, "Float8TensorStorage", None) or classes.Float8TensorBase)(**parts)
    return classes.Float8Tensor(shape=x.shape, dtype=x.dtype, **parts)


def _transpose(codes, *unused, **options):
    return codes.movedim(-1, 0).contiguous()


def _dequantize(tensor, dtype=4):
    if not hasattr(tensor, "_scale_inv"):
        return tensor.float()
    codes = tensor._transpose.movedim(0, -1) if tensor._data is None else tensor._data
    return (codes.view(_TORCH_DTYPE[int(tensor._fp8_dtype)]).float() * tensor._scale_inv).to(_TORCH_DTYPE[int(dtype)])


def _gemm(
    a, turn_a, b, turn_b, out, quantizer, dtype, bias, bias_dtype, gelu, gelu_input, is_gradient, *rest, **options
):
    """cuBLAS is column-major, so `b` is the left operand."""
    assert out is None and quantizer is None and not gelu
    left, right = _dequantize(b), _dequantize(a).flatten(0, -2)
    assert not hasattr(a, "_scale_inv") or not any(size % 16 for size in (*right.shape, *left.flatten(0, -2).shape))
    product = (left.flatten(0, -2).t() if turn_b else left) @ (right.t() if turn_a else right)
    has_bias = bias is not None and bias.numel() > 0
    if has_bias and not is_gradient:
        product = product + bias
    bias_gradient = left.flatten(0, -2).sum(0).to(bias.dtype) if has_bias and is_gradient else None
    return product.to(_TORCH_DTYPE[int(dtype)]), bias_gradient, None, None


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
    r"(?<!from )(?<!import )\btorch\.cuda\.": "_cuda.",
    r"torch\.is_autocast_enabled\(\)": 'torch.is_autocast_enabled("cpu")',
    r"\.is_cuda\b": ".is_cpu",
    r"\.cuda\(\)": ".cpu()",
    '"cuda"': '"cpu"',
}


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Points the source's device checks at the CPU."""

    def exec_module(self, module):
        source = self.get_source(module.__name__)
        if module.__name__ == "transformer_engine.common":
            source += "\ndef load_framework_extension(framework): pass\n"
        else:
            for pattern, replacement in _DEVICE_CHECKS.items():
                source = re.sub(pattern, replacement, source)
        module._cuda = _Hopper()
        exec(compile(source, self.path, "exec", dont_inherit=True), vars(module))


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
