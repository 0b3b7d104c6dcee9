"""A training run before it starts: its settings, its machines and its memory."""
