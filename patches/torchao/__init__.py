"""Patches for torchao. They import it only when they are applied."""
