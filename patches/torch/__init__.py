"""Patches for torch itself. The private names that they replace are held by their scenarios in tests/upstream."""
