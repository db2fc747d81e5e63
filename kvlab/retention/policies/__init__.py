"""The built-in eviction policies, and their own parts."""
