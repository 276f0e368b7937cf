"""Patches for NVIDIA ModelOpt. They import it only when they are applied."""
