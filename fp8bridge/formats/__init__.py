"""Published FP8 files, in four parts: their `conventions`, how we `read` and `write` them, and a model's `source`.

The parts share the tensor that holds a file's codes and scales, and transformers' rules for renaming and stacking.
"""
