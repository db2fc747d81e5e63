"""The decoder-only language model that every attention variant plugs into."""
