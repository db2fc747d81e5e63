"""Corpora, tokenizers, chat templates, packing and generated tasks."""
