"""Fine-tuning, and its rehearsal and memory trace, which share its code."""
