"""Evaluations of models (perplexity, recall, reasoning, head diversity) and their reports."""
