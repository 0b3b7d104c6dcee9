"""One module for each trainer, which reads its file into the plan."""
