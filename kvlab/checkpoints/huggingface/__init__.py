"""Reads and writes the Hugging Face checkpoint format.

Every model family loads into kvlab's one `Decoder`, so a family is only a translation of
config.json and of tensor names. Here an "array" is a weight of kvlab's model, and a "tensor" is a
weight in the checkpoint.
"""
