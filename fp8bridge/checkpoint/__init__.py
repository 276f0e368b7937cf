"""Checkpoints that resume on any mesh, and exports for serving engines."""
