"""How LLaMA-Factory reads its config and its data."""
