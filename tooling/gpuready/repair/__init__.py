"""Choosing a torch build, and changing an environment as one transaction."""
