"""Where torch starts to make a graph that leaves this process: a module, and its function that takes the model."""

import torch

EXPORT = "torch.export._trace", "_export"  # for ONNX with dynamo=True as well
TRACE = "torch.jit._trace", "_trace_impl"
TRACED_ONNX = (
    "torch.onnx._internal.torchscript_exporter.utils" if torch.__version__ >= "2.9" else "torch.onnx.utils",
    "_export",
)


def is_exporting() -> bool:
    """Or tracing. In some versions the public `is_exporting` is also true under `torch.compile`."""
    if torch.compiler.is_compiling():
        return getattr(torch.compiler, "_is_exporting_flag", False)
    return torch._C._is_tracing()
