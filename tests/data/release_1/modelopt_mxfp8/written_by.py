"""Wrote this folder, at commit 38e4e70, which had no name for MXFP8. Never write it again."""

from pathlib import Path

from modelopt.torch import quantization as mtq
from support import mlp

import fp8bridge

fp8bridge.save(fp8bridge.prepare(mlp(32, 32), "modelopt", recipe=mtq.MXFP8_DEFAULT_CFG), Path(__file__).parent)
