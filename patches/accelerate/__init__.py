"""Patches for Accelerate. They import it only when they are applied."""
