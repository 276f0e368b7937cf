"""The FP8 products, with their gradients."""
