"""Patches for diffusers. They import it only when they are applied."""
