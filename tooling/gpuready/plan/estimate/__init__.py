"""How long a run takes: its work, divided by a speed that was published or timed."""
