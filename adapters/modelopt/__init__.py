"""NVIDIA ModelOpt: simulated FP8, calibration and 2:4 sparsity."""
