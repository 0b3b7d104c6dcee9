"""A training run before it starts: its plan, its inputs, its machines and its memory."""
