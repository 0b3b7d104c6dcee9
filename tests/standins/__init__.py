"""Stand-ins for a GPU driver, torch wheels, a package index and a model. They compute nothing."""
