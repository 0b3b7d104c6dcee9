"""gpuready's own trainer, whose config is the recipe."""
