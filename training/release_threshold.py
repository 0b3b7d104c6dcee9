"""`invoke threshold` as a script: the shortfall of the corpus in each category."""

from gpuready.cli import run_script

if __name__ == "__main__":
    run_script("threshold")
