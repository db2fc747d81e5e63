"""Training DynTS's importance predictor."""
