"""Our features inside torch."""
