"""Models that version 0.1 pickled whole name these here. Nothing else may import this file."""

from fp8bridge.layers.classes import Fp8Layer, _new_layer

__all__ = ["Fp8Layer", "_new_layer"]
