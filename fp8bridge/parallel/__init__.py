"""Meshes, FSDP2, and the one place that looks inside DTensors."""
