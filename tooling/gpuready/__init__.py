"""Find out whether a fine-tuning run will work before paying for the GPU."""

__version__ = "0.1.0"
