"""`fp8bridge run` puts this folder on PYTHONPATH, where python looks for `sitecustomize` as it starts."""
