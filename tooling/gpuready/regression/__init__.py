"""Building and running engines, and judging them with the preflight's check and report types."""
