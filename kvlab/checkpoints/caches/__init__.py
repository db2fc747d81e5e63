"""KV caches on disk: a folder with the arrays as safetensors, and all else as JSON."""
