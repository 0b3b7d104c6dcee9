"""Running the user's own command, contained, to see what it does."""
