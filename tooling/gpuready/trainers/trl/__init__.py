"""How TRL reads its config and its data."""
