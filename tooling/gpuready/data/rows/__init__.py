"""Rows as another trainer maps, renders, cuts or drops them. Its own rules are in `trainers`."""
