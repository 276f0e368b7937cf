"""`save` and `load`: checkpoints that resume on any mesh."""
