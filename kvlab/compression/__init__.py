"""Converting a trained model so that it caches less."""
