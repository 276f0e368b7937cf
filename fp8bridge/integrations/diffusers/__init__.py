"""Our features inside diffusers."""
