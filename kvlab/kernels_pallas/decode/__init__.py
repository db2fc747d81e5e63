"""One query token against a compressed cache."""
