"""Sharding with FSDP2, and gathering its weights as FP8 bytes."""
