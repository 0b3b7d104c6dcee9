"""Building the native engine, converting models for it, and running it."""
