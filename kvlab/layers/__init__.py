"""The building blocks of a model: linear layers, norms and rotary embeddings."""
