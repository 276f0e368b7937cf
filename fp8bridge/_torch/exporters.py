"""Where torch starts to make a graph that leaves this process: a module, and its function that takes the model."""

import torch

EXPORT = "torch.export._trace", "_export"  # for ONNX with dynamo=True as well
TRACE = "torch.jit._trace", "_trace_impl"
TRACED_ONNX = (
    "torch.onnx._internal.torchscript_exporter.utils" if torch.__version__ >= "2.9" else "torch.onnx.utils",
    "_export",
)
# While torch had this flag, its public `is_exporting` could also be true under `torch.compile`.
_HAS_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_HAS_FUNCTION = hasattr(torch.compiler, "is_exporting")


def is_exporting() -> bool:
    """Or tracing."""
    if torch.compiler.is_compiling():
        return torch.compiler._is_exporting_flag if _HAS_FLAG else _HAS_FUNCTION and torch.compiler.is_exporting()
    return torch._C._is_tracing()
