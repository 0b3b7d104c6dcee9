"""`invoke threshold` as a script: the shortfall of the corpus in each category."""

from run_task import run_task

if __name__ == "__main__":
    run_task("threshold")
