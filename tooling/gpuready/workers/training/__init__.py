"""Fine-tuning, and its memory trace, which shares its code."""
