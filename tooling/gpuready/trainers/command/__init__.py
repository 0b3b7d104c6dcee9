"""A command of the user's own. It has no file to read, so its plan is what was observed."""
