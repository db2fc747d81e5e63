"""The training loop, and in `tasks` the models and losses that it trains."""
