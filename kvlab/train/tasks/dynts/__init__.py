"""Trains the token-importance predictor of the DynTS eviction policy."""
