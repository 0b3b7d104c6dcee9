"""`invoke prepare` as a script."""

from run_task import run_task

if __name__ == "__main__":
    run_task("prepare")
