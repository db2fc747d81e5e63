"""Text, tokenizers and packing."""
