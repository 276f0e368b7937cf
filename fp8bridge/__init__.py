"""FP8 training and inference for PyTorch models."""

from fp8bridge import aliases
from fp8bridge.checkpoint.loading import load
from fp8bridge.checkpoint.saving import save
from fp8bridge.diagnostics.compare import compare
from fp8bridge.diagnostics.report import report
from fp8bridge.errors import Error
from fp8bridge.formats.exporting import export, export_tensors
from fp8bridge.patches import patch, unpatch
from fp8bridge.patches.quantization_config import Fp8Config
from fp8bridge.preparing import prepare

__all__ = [
    "Error",
    "Fp8Config",
    "compare",
    "export",
    "export_tensors",
    "load",
    "patch",
    "prepare",
    "report",
    "save",
    "unpatch",
]

aliases.install()
