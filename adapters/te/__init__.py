"""Transformer Engine: its `Linear` on local shards, inside its autocast."""
