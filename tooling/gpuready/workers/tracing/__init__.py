"""The memory of a training step, traced on tensors that have shapes and no data."""
