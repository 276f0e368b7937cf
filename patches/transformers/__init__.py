"""Patches for transformers. They import it only when they are applied."""
