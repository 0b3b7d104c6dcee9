"""A training run before it starts: its settings, its machines, its memory and its time."""
