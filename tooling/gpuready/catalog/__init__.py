"""Tables of what exists: torch builds, tested stacks, GPUs and drivers."""
