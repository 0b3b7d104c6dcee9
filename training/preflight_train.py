"""`invoke preflight`, preferring the interpreter that runs this if it has torch."""

from run_task import run_task

if __name__ == "__main__":
    run_task("preflight", uses_torch=True)
