"""Files on disk: safetensors, finding a model's files, and replacing a folder's contents safely."""
