"""`nox -s hardware`: our own commands on a real machine, and a record of how they did."""
