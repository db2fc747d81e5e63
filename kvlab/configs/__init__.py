"""The typed, frozen configs of models and training runs, and the named presets."""
