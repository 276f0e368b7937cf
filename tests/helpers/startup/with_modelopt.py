"""Importing this imports ModelOpt, which takes seconds, so that the ranks that fork afterwards need not."""

import importlib

from fp8bridge import patches

patches.enable_before_import("modelopt")
importlib.import_module("modelopt.torch.quantization")
