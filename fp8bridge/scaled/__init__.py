"""An FP8 tensor as (codes, scale, block): its op table, its FSDP hooks, and the FP8 linear."""
