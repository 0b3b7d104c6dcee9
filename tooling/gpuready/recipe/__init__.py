"""The YAML file that describes a run, as typed values."""
