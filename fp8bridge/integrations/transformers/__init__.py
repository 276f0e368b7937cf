"""Our features inside transformers."""
