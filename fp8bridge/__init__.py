"""FP8 training and inference for PyTorch models."""

from fp8bridge.checkpoint.loading import load
from fp8bridge.checkpoint.saving import save
from fp8bridge.converter.convert import convert
from fp8bridge.diagnostics.compare import compare
from fp8bridge.diagnostics.report import report
from fp8bridge.errors import Error, Fp8Warning
from fp8bridge.formats.write.export import export, export_tensors
from fp8bridge.integrations import catalogue  # noqa: F401  it registers the patches
from fp8bridge.integrations.config import Fp8Config
from fp8bridge.migrations import pickles
from fp8bridge.patches import patch, unpatch
from fp8bridge.preparing import prepare
from fp8bridge.versions import VERSION as __version__

__all__ = [
    "Error",
    "Fp8Config",
    "Fp8Warning",
    "__version__",
    "compare",
    "convert",
    "export",
    "export_tensors",
    "load",
    "patch",
    "prepare",
    "report",
    "save",
    "unpatch",
]

pickles.install()
