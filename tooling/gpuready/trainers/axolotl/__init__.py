"""How axolotl reads its config and its data."""
