"""One training loop, and what it trains."""
