"""Saves and loads models and training runs, in kvlab's format and in Hugging Face's."""
