"""Corpora, tokenizers, reasoning problems and their grading."""
