"""The keys of the newest release that we know of each trainer, for when it is not installed."""
