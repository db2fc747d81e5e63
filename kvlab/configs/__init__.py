"""Typed, frozen configs, and the presets."""
