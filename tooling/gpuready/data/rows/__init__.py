"""What a trainer supplies to the scan: its datasets, how they are read, and their formats."""
