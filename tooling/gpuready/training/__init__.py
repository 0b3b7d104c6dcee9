"""Training and export, from the tool's side. The work itself is in `workers.training`."""
