"""FP8 training and inference for PyTorch models."""

from fp8bridge.checkpoint.exporting import export
from fp8bridge.checkpoint.loading import load
from fp8bridge.checkpoint.saving import save
from fp8bridge.comparing import compare
from fp8bridge.errors import Error
from fp8bridge.patches import patch, unpatch
from fp8bridge.preparing import prepare
from fp8bridge.reporting import report

__all__ = ["Error", "compare", "export", "load", "patch", "prepare", "report", "save", "unpatch"]
