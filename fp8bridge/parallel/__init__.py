"""Meshes, tensor parallelism, FSDP2, and the one place that looks inside DTensors."""
