"""The FP8 tensor: its forms, its op table, and the recipes that make one."""
