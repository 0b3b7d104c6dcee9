"""Reading, normalising, splitting and tokenizing records, as streams."""
